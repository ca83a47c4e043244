"""safetensors: a length, a JSON header, then the tensors' bytes with no gaps. It has no checksums and no ties."""
