"""A run's folder, and how a run starts, resumes and recovers."""
