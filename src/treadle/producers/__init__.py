"""Who makes a step's trajectories: this process, other processes, or the rows themselves."""
