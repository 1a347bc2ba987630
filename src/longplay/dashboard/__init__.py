"""This package is the dashboard, as a live page and as a report in one file."""
