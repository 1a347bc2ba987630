"""This package assigns users to the arms of a rollout, and compares what the arms earn."""
