"""Turns tables of one impression a row into events, so that a backtest and a publish see the same bytes."""
