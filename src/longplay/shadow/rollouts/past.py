"""This module keeps what users did before a rollout, which takes the noise of their habits out of its lifts."""

from msgspec import Struct


class UserPast(Struct):
    """The rolling sums of fixed buckets of users."""
