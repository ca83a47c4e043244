"""Values that are computed from other values, such as casts and joins."""
