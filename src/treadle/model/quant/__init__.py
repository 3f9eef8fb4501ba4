"""Quantised bases: those that are published so, and those that are rounded as they load."""
