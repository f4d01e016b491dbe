"""What only one task needs."""
