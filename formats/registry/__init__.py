"""The list of formats, plug-ins included, and telling which one a file is in."""
