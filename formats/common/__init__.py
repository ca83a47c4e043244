"""Errors, limits and wording, which every other folder uses."""
