"""The rewards of a policy with `blend = "auto"`, and the weights that it starts from."""

from collections.abc import Mapping, Sequence

from longplay.bandit.policy import PolicyDefinition
from longplay.bandit.snapshot import Blend
from longplay.schemas.errors import SettingsError
from longplay.shadow.tuning.blend_search import MAX_REWARDS
from longplay.shadow.verdicts.goal import GoalSettings


def starting_blend(
    among: Sequence[str], goal: GoalSettings | None, policies: Mapping[str, PolicyDefinition], place: str
) -> Blend:
    """Returns a tuned policy's first weights, with 0 for each other reward that it may use.

    It starts as the baseline. If that learns no reward, it starts on the tightest guardrail, or else the first reward.
    """
    if goal is None:
        raise SettingsError(f'[{place}] has blend = "auto", which tunes toward a goal. Add [goal], with its metric.')
    baseline = policies.get(goal.baseline)
    if baseline and baseline.tuned:
        raise SettingsError(f'[goal] baseline is "{goal.baseline}", which is tuned against the baseline. Name another.')
    guardrails = sorted((name for name in goal.guardrails if name in among), key=goal.guardrails.__getitem__)
    if baseline and baseline.blend:
        start = baseline.blend
    elif guardrails:
        start = {guardrails[0]: 1.0}
    else:
        start = {among[0]: 1.0}
    blend = dict.fromkeys(sorted({*among, *start}), 0.0) | start
    if not 2 <= len(blend) <= MAX_REWARDS:
        cure = 'Name those that it may use, as in among = ["a", "b"].' if len(blend) > 1 else "Give it another."
        raise SettingsError(
            f'[{place}] has blend = "auto", which needs 2 to {MAX_REWARDS} rewards, and has {len(blend)}. {cure}'
        )
    return blend
