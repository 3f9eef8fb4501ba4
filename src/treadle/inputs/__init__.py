"""What a run is made from: its rows, chat template, rewards and environments, loaded and checked before any weight."""
