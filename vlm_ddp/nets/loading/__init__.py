"""From a name to a model: its files, its weights, its adapter, and which weights train."""
