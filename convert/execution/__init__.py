"""Carrying out a plan: writing each file, publishing them together, and reporting."""
