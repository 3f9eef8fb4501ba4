"""One decoder, for sampling and for training."""
