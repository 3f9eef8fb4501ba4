"""Users' functions as rewards, whether they were written for Treadle, TRL or verl."""
