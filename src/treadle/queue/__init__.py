"""The durable record of trajectories, through which every one passes on its way to the learner."""
