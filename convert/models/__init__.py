"""A model as planning sees it, and opening one from a file or a folder."""
