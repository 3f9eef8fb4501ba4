"""The quantised formats that models are published in."""
