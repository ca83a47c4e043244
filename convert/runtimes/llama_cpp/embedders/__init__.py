"""What follows the last layer of an embedder or a reranker, for llama.cpp and back."""
