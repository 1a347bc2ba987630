"""Listening-time rewards, contextual bandits and shadow evaluation, on Kafka or on files."""
