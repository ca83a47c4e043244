"""Model folders: which files are the weights, which belong beside them, and how loaders want them named."""
