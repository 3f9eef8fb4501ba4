"""Learner ranks, sampler replicas and environment workers as Ray actors. Only `config` imports without Ray."""
