"""The steps of a conversion. Each takes a Model and returns another, without reading tensor data."""
