"""mlx-lm, which runs language models on Apple's machines."""
