"""`treadle serve`: one loaded model, on which many people train and sample their own adapters."""
