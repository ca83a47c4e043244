"""Element types, and casts between the float ones."""
