"""A run: its config and folder, the training loop, evaluation and export."""
