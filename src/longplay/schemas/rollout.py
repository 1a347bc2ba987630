"""A rollout: what an impression logs of it, the steps that a learner publishes, and what is reported."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

BUCKETS = 10_000
"""Users are hashed into so many. A share is a whole number of them, and they are the units of the intervals."""

Arm = Literal["treatment", "control"]
RolloutState = Literal["holding", "ramping", "done", "rolled_back"]
Wait = Literal["command", "hold", "results", "behind", "input", "arms", "shares", "goal", "guardrails"]
PER_USER = "listen_s_per_user", "days_per_user"
"""The metrics that only a rollout has: listening time, and days with a play, for each user of an arm."""

SHARE_RULE = "Give a share of users from 0.0001 to 1, with at most four decimals, such as 0.05 for 5%."
END_BY_COMMAND = "A fixed share does not roll back by itself. End it with `longplay rollback`."
FIRST_RESULTS = (
    "It waits for the first impressions of this step, which close one window after they were shown. If it waits"
    ' longer, check that they are logged with their field "rollout", and that a worker runs the policy.'
)

_FIXED_BUCKETS = "fixed-"
_Name = Annotated[str, Meta(pattern=r"^[\w-]+$", max_length=64)]


class Assignment(Struct, frozen=True):
    """The rollout under which an impression was shown, its step, and the user's arm."""

    id: _Name
    """The id of the promotion. Each command makes a new one."""
    salt: _Name
    policy: _Name
    control: _Name
    ramp: bool
    step: Annotated[int, Meta(ge=0, le=BUCKETS)]
    share: Annotated[float, Meta(ge=0.0001, le=0.9999)]
    arm: Arm


class RampStep(Struct, frozen=True):
    """A learner's decision on the promotion `id`. With a `reason` it is a rollback, whose share is 0."""

    id: str
    step: int
    share: float
    reason: str | None = None
    time_ms: int | None = None
    """When a rollback was decided."""


class ArmValue(Struct):
    """What one arm earned. Its interval is null while it has too few users."""

    mean: float | None
    lower: float | None
    upper: float | None


class ArmComparison(Struct):
    """`relative` is how much more the treatment earned, as a share of the control's value."""

    treatment: ArmValue
    control: ArmValue
    relative: float | None
    lower: float | None
    upper: float | None


class ArmUsers(Struct):
    """How many different users each arm has had in one step. These are estimates."""

    treatment: int
    control: int
    mismatch: float | None = None
    """How many more users the treatment has than its share should give, as a share of those. Null unless it is sure."""


class Look(Struct):
    """When the arms were last compared. All the impressions of one step up to `time` are in it."""

    time: str
    share: float
    impressions: dict[Arm, int]
    users: ArmUsers | None = None
    """Null in a look that release 0.2 took."""
    past_days: float = 0.0
    """How many days of the users' past the comparisons are adjusted by. It is 0 if they have none."""


class Rollout(Struct, kw_only=True):
    """`share` of the users get `policy`, and the rest get `control`."""

    id: str
    policy: str
    control: str
    share: float
    state: RolloutState
    step: int
    """How often a ramp has raised the share."""
    waiting_for: Wait | None = None
    message: str = ""
    """What it waits for, or why it rolled back, in words."""
    started: str | None = None
    """When the first of its impressions was shown. Null until that has closed."""
    rolled_back: str | None = None
    """When it rolled back. For a ramp that did so by itself, that is when the impressions that decided it closed."""
    look: Look | None = None
    metrics: dict[str, ArmComparison] = {}
    """What a slot earned in each arm, as of the last look. The metrics of `[goal]` decide."""
    per_user: dict[str, ArmComparison] = {}
    """`listen_s_per_user` and `days_per_user`, over this step. Those in `[rollout] guardrails` decide."""
    per_bucket: dict[str, ArmComparison] = {}
    """`impressions` and `listen_s` for each bucket of users, with no adjustment."""
    harmed: list[str] = []
    """The metrics of `[goal]` and `[rollout] guardrails` that were surely past their limit at the last look."""


def rollout_state(share: float, ramp: bool) -> RolloutState:
    if share in (0, 1):
        return "done" if share else "rolled_back"
    return "ramping" if ramp else "holding"


def salt_of(name: str) -> str:
    """Returns the salt of a new rollout. It says itself how users are assigned, since every release passes it on."""
    return _FIXED_BUCKETS + name


def has_fixed_buckets(salt: str) -> bool:
    """Returns whether a rollout's buckets are those in which the past is kept. Those of release 0.2 are not."""
    return salt.startswith(_FIXED_BUCKETS)


def is_share(share: float) -> bool:
    return 0 < share <= 1 and round(share * BUCKETS) / BUCKETS == share


def share_text(share: float) -> str:
    """
    >>> share_text(0.05), share_text(0.0001), share_text(1)
    ('5%', '0.01%', '100%')
    """
    return f"{100 * share:.4g}%"
