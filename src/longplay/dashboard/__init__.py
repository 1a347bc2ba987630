"""Decisions over HTTP, the dashboard and the report."""
