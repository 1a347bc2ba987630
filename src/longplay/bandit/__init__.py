"""Features, models and exploration."""
