"""This package guesses a log's settings, for `longplay init`."""
