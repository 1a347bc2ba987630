"""The `[rollout]` section."""

from typing import Annotated

from msgspec import Meta, Struct

from longplay.config.tables import must_be_positive
from longplay.schemas.rollout import SHARE_RULE, is_share
from longplay.schemas.times import Duration


class RolloutSettings(Struct, frozen=True):
    steps: Annotated[tuple[float, ...], Meta(max_length=20)] = (0.01, 0.05, 0.25, 0.5, 1.0)
    hold: Duration = Duration("1d")

    def __post_init__(self) -> None:
        must_be_positive(hold=self.hold)
        for share in self.steps:
            if not is_share(share):
                raise ValueError(f"steps has {share:g}. {SHARE_RULE}")
        if list(self.steps) != sorted(set(self.steps)) or len(self.shares) < 2:
            raise ValueError("steps must rise, and start below 1, as in [0.01, 0.05, 0.25, 0.5, 1].")

    @property
    def shares(self) -> list[float]:
        """The steps, of which the last is always everyone."""
        return sorted({*self.steps, 1.0})
