"""Reads rows from each kind of source, as they were written."""
