"""Bytes at rest: descriptors, the Readers and Writers of each format, and what they share."""
