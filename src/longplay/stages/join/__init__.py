"""Joins impressions to their stream ends within the window, and drops duplicates."""
