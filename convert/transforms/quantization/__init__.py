"""Checkpoints whose weights mean nothing without their scales."""
