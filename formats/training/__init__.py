"""Checkpoints that training leaves as many files, one or more for each rank. Each is opened as one model."""
