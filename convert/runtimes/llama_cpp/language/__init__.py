"""Lays out a language model for llama.cpp, and back."""
