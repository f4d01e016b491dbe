"""Loading models and running them: families, generation, adapters, the feature cache."""
