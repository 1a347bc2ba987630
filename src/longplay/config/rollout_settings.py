"""The `[rollout]` section."""

from typing import Annotated

from msgspec import Meta, Struct

from longplay.config.tables import must_be_positive
from longplay.schemas.errors import suggest
from longplay.schemas.rollout import PER_USER, SHARE_RULE, is_share
from longplay.schemas.times import Duration


class RolloutSettings(Struct, frozen=True):
    steps: Annotated[tuple[float, ...], Meta(max_length=20)] = (0.01, 0.05, 0.25, 0.5, 1.0)
    hold: Duration = Duration("1d")
    guardrails: dict[str, float] = {}
    """The share by which each metric of `PER_USER` may fall."""

    def __post_init__(self) -> None:
        must_be_positive(hold=self.hold)
        for share in self.steps:
            if not is_share(share):
                raise ValueError(f"steps has {share:g}. {SHARE_RULE}")
        if list(self.steps) != sorted(set(self.steps)) or len(self.shares) < 2:
            raise ValueError("steps must rise, and start below 1, as in [0.01, 0.05, 0.25, 0.5, 1].")
        for name, margin in self.guardrails.items():
            if name not in PER_USER:
                raise ValueError(
                    f'guardrails has "{name}". {suggest(name, PER_USER)} A guardrail on a reward belongs in [goal].'
                )
            if not 0 <= margin < 1:
                raise ValueError(
                    f"guardrails has {name} = {margin:g}. Give the share by which it may fall, from 0 to below 1, such"
                    " as 0.02 for 2%."
                )

    @property
    def limits(self) -> dict[str, float]:
        """The lowest lift that each guardrail allows."""
        return {name: -margin for name, margin in self.guardrails.items()}

    @property
    def shares(self) -> list[float]:
        """The steps, of which the last is always everyone."""
        return sorted({*self.steps, 1.0})
