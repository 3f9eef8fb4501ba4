"""Places a sampler and a learner: in this process, or on Ray."""
