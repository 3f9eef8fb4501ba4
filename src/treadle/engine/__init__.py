"""Sampling: continuous batching over a paged, prefix-sharing KV cache."""
