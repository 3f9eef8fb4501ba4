"""Learner ranks and sampler replicas as Ray actors."""
