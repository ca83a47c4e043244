"""Archives that can hold the files of several formats."""
