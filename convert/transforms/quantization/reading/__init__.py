"""Reading quantised checkpoints: one module for each scheme of the table in ../schemes.py."""
