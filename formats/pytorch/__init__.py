"""PyTorch checkpoints: a pickled object tree that refers to storages, in a zip, a plain stream or a folder."""
