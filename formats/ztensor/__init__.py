"""The five generations of zTensor. A file holds a magic number, aligned blobs, a CBOR manifest and a footer."""
