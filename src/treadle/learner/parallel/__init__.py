"""A learner whose model is spread over ranks."""
