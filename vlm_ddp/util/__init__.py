"""Errors, the console, safe writing, and config files."""
