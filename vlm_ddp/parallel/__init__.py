"""Starting ranks, what they tell each other, signals, and sharding."""
