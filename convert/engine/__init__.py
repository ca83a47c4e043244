"""The pipeline that moves tensors' bytes to a consumer, in parallel and in order."""
