"""This package is the study: the paper's experiment, on any log."""
