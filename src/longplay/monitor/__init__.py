"""Computes what only people read: checks of the input and of lag, heartbeats, cluster profiles, and the log.

The kinds of alert that the checks raise are registered in `schemas/alerts.py`.
"""
