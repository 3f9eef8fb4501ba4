"""A Sampler and a Learner whose work is done by `treadle serve`."""
