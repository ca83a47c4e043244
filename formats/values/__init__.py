"""Value sources. Behind every descriptor is one, which yields its dense, row-major, little-endian bytes."""
