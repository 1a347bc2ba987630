"""Looks up each outcome's co-cluster and moments, and computes the rewards of `rewards/functions.py`."""
