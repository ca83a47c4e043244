"""The public functions, one to a module."""
