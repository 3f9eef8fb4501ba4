"""The blocks that the decoder is made of."""
