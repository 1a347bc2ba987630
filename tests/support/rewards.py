"""Rewards as a user might write them."""

import numpy as np


def half_saved(listening, group):
    saved = np.array([signals.get("saved", 0) for signals in listening.signals])
    return (np.minimum(listening.seconds / group.mean_s, 1) + saved) / 2


def vandal(listening, group):
    listening.seconds[:] = group.mean_s[:] = 0
    listening.signals[0].clear()
    return listening.seconds


def one_number(listening, group):
    return 0.5


def minutes(listening, group):
    return listening.seconds / 60
