"""Bytes in files and in memory: reading ranges, copying with strides, and checksums."""
