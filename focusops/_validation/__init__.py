"""Converts public arguments to those of the native ops. The ops and the reference share it."""
