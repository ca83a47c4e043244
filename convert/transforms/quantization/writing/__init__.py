"""Quantises a model without calibration data, for vLLM and transformers."""
