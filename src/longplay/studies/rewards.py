"""This module fits groups and moments on the training part alone, and gives every impression its rewards by them."""

import numpy as np

from longplay.config.settings import MomentSettings
from longplay.features.hashing import ShownItems
from longplay.groups.clusters import Clusters
from longplay.groups.methods import GroupingMethod
from longplay.rewards.calibration import CalibratedReward, CalibrationTable, relative_time
from longplay.rewards.exposure import ShownReward
from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, Moments, MomentTable
from longplay.rewards.outcomes import Grouped
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.errors import LongplayError
from longplay.schemas.study import GroupingFit
from longplay.stages.reward.regroup import Regrouping, history_rows, regroup
from longplay.studies.design import Design
from longplay.studies.sample import Sample


def fit_rewards(design: Design, sample: Sample, cut: int) -> tuple[dict[str, Floats], dict[str, GroupingFit]]:
    """Returns the impressions' rewards by model, and how well each grouping fits.

    The impressions before number `cut` are the training part.
    """
    plan = design.plan
    settings = plan.settings.moments
    groups: dict[GroupingMethod | None, Grouped] = {None: _in_one_group(sample, cut, settings)}
    fits = {}
    for name, label in design.grouping_labels().items():
        method = plan.groupings[name].method
        groups[method], fits[name] = _fit_grouping(method, label, sample, cut, settings)

    is_seen = sample.is_seen

    def earned(name: str) -> Floats:
        reward = plan.rewards[name]
        group = groups[plan.groupings[reward.grouping].method if reward.grouping else None]
        if isinstance(reward, ShownReward):
            items = ShownItems.of(sample.shown, np.zeros(len(sample), np.int64))
            return items.have(reward.feature, reward.values).astype(float)
        if not isinstance(reward, CalibratedReward):
            return reward(Listening(sample.listen_s, sample.signals), group.moments)
        table = CalibrationTable.empty(int(group.users.max()) + 2, int(group.items.max()) + 2)
        target = np.where(is_seen & (np.arange(len(sample)) < cut), earned(reward.target), np.nan)
        relative = relative_time(sample.listen_s, group.moments.mean_s)
        return table.observe(group.users, group.items, sample.time_ms, relative, target, settings.half_life)

    return {name: np.where(is_seen, earned(name), 0.0) for name in design.labels}, fits


def _in_one_group(sample: Sample, cut: int, settings: MomentSettings) -> Grouped:
    """Gives every impression the moments of all streams of the training part."""
    anyone = np.full(len(sample), UNKNOWN)
    table = MomentTable.empty()
    table.observe(anyone[:cut], anyone[:cut], sample.time_ms[:cut], sample.listen_s[:cut], settings)
    moments = table.look_up(anyone, anyone, int(sample.time_ms[cut]), sample.listen_s, settings)
    return Grouped(users=anyone, items=anyone, moments=moments)


def _fit_grouping(
    method: GroupingMethod, label: str, sample: Sample, cut: int, settings: MomentSettings
) -> tuple[Grouped, GroupingFit]:
    """Clusters the training part. Returns every impression's co-cluster and moments, and how well the clusters fit."""
    user_keys, item_keys = method.keys(sample.user, sample.item, sample.feature_values)
    history = history_rows(sample.time_ms[:cut], user_keys[:cut], item_keys[:cut], sample.listen_s[:cut])
    try:
        found = regroup(method, history, Clusters.empty(1), Clusters.empty(1), settings)
    except LongplayError as error:
        raise LongplayError(f"{label} cannot be made. {error}") from None
    users = found.users.of(user_keys)
    items = found.items.of(item_keys)
    moments = found.fitted.look_up(users, items, int(sample.time_ms[cut]), sample.listen_s, settings)
    explained, explained_frozen = _explained(found, method.overfits, users, items, sample, cut, settings)
    fit = GroupingFit(
        label=label,
        users=found.users.count,
        items=found.items.count,
        explained=explained,
        explained_frozen=explained_frozen,
    )
    return Grouped(users=users, items=items, moments=moments), fit


def _explained(
    found: Regrouping, overfits: bool, users: Ints, items: Ints, sample: Sample, cut: int, settings: MomentSettings
) -> tuple[float | None, float | None]:
    """Returns R² of log(1 + seconds) on the test streams: by running means, and by the training part's means."""
    log_s = np.log1p(sample.listen_s)
    time_ms = sample.time_ms
    cut_ms = int(time_ms[cut])
    streamed = log_s[cut:] > 0
    actual = log_s[cut:][streamed]
    if len(np.unique(actual)) < 2:
        return None, None
    fitted = MomentTable.empty(found.users.count, found.items.count)
    fitted.observe(users[:cut], items[:cut], time_ms[:cut], log_s[:cut], settings)
    # The running table starts as the service's does: with no groups, until they take effect at the cut.
    anyone = np.full(cut, UNKNOWN)
    running = MomentTable.empty()
    running.observe(anyone, anyone, time_ms[:cut], log_s[:cut], settings)
    running.regroup(fitted, found.kept, overfits, cut_ms, settings)

    def r_squared(predicted: Moments) -> float:
        return float(1 - np.mean((actual - predicted.mean_s[streamed]) ** 2) / actual.var())

    return (
        r_squared(running.observe(users[cut:], items[cut:], time_ms[cut:], log_s[cut:], settings)),
        r_squared(fitted.look_up(users[cut:], items[cut:], cut_ms, log_s[cut:], settings)),
    )
