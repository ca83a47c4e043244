"""Runs a program that weightcast is timed against: `peers.py MODULE.FUNCTION ARGUMENT...`."""

import importlib
import sys

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    getattr(importlib.import_module(f"features.{module}"), function)(*sys.argv[2:])
