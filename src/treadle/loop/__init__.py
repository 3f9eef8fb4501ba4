"""The training loop: `launch` puts a run together, and `trainer` makes its steps."""
