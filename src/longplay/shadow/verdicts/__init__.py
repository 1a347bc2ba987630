"""This package compares the policies with each other and with the goal, and gives the verdicts."""
