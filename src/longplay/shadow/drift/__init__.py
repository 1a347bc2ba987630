"""This package detects changes in the traffic, and in what the served policies earn."""
