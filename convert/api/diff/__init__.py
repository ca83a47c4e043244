"""`diff`: compare two checkpoints by value."""
