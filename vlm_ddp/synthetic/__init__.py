"""Drawn datasets, for the demo and the small recipes."""
