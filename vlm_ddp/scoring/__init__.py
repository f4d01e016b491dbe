"""Metrics, and the pages and files that show results."""
