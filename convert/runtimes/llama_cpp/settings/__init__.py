"""Translates between a model's settings and the keys of a GGUF file."""
