"""Framework adapters, one module per framework. Importing this package imports none of them."""
