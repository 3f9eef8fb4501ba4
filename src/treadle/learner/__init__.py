"""Training: packed forward and backward passes, the optimizer, and saved weights."""
