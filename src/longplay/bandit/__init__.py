"""The contextual bandit: models, exploration, policies and their snapshots."""
