"""All that a run does besides its steps."""
