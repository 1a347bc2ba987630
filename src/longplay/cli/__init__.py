"""This package is the `longplay` command.

`main.py` declares the commands and their flags, and a module whose name ends in `_run` does the work of one.
"""
