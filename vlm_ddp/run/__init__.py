"""A run's folder, its checkpoints, its logs, and publishing its model."""
