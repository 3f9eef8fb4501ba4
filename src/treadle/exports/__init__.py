"""Writes a run's policy for other tools to load, with a model card."""
