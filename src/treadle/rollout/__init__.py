"""Episodes: a sampler and an environment take turns, and the tokens that pass between them become trajectories."""
