"""This package fetches schemas from a schema registry."""
