"""Looks up each outcome's co-cluster and moments, and computes every reward."""
