"""The `focusops` command. A subcommand's optional dependencies are imported only when it runs."""

import importlib
import io
import sys
from collections.abc import Sequence

from focusops.cli.options import build_parser
from focusops.errors import InputError

# The commands whose module has a different name.
_MODULE_NAMES = {"eval": "evaluate"}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand, and exit with a one-line message if its input is invalid.

    Args:
        arguments: The command line without the program name. The default is `sys.argv[1:]`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console's encoding may lack a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(arguments)
    module_name = _MODULE_NAMES.get(options.command, options.command)
    try:
        importlib.import_module(f"focusops.cli.{module_name}").run_command(options)
    except ModuleNotFoundError as error:
        hint = 'run `pip install ".[train]"` in the focusops source directory'
        sys.exit(f"focusops {options.command} requires {error.name}: {hint}")
    except (InputError, OSError) as error:
        sys.exit(f"focusops {options.command}: {error}")
