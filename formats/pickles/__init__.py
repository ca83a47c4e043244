"""Plain pickles of torch tensors or numpy arrays, as pickle, joblib and Paddle write them."""
