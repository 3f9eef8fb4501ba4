"""Reads and writes the tensors of checkpoints."""
