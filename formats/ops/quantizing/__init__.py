"""Matrices rounded to the nearest of a few codes, with a scale for each row, group or block."""
