"""numpy's own files: one array in a `.npy`, and a zip of those in a `.npz`."""
