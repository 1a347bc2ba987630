"""This package has what the commands read from a running system, and write to it."""
