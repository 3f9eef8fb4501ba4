"""A run's config: its keys, and reading it from TOML and flags. Each section's class lives beside its component."""
