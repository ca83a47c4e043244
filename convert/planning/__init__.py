"""From options to a plan: every file of the output, settled before a byte is written."""
