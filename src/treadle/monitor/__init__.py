"""What a run tells people: its metrics, the findings in them, and the terminal."""
