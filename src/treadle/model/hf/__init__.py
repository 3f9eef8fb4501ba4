"""Any model that transformers runs, made to look like the decoder."""
