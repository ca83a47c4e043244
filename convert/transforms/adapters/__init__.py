"""Merging a LoRA adapter that peft has saved. apply.py has the order of the steps."""
