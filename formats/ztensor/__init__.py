"""zTensor: a magic, aligned blobs, a CBOR manifest and a footer, in five generations."""
