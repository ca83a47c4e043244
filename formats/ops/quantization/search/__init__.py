"""The search for the scales that give the least weighted error. Running it needs numba, and planning it does not."""
