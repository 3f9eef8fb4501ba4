"""The memory plan: what a run will take, from its config and its longest rows, and the sizes that make it fit."""
