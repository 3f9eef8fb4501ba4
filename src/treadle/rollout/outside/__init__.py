"""Tools and environments that other projects define."""
