"""Scores a policy on held-out prompts, during a run or after it."""
