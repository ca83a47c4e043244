"""A safetensors file holds a length, a JSON header, then tensor data with no gaps. It has no checksums or ties."""
