"""What a run is made from and what it keeps: its inputs, its folder, resuming, evaluating and exporting."""
