from focusops.cli import main

main()
