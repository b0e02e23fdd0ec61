"""Errors that the command line reports without a traceback."""


class InputError(ValueError):
    """An invalid file or setting that the user can fix. The message names it."""
