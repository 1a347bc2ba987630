"""Groups and moments fitted on the training part alone, and the rewards that they give every impression."""

import numpy as np

from longplay.config.settings import MomentSettings
from longplay.groups.clusters import Clusters
from longplay.groups.methods import GroupingMethod
from longplay.rewards.calibration import CalibratedReward, CalibrationTable, relative_time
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
    """The impressions before number `cut` are the training part."""
    plan = design.plan
    train = sample[:cut]
    settings, cut_ms = plan.settings.moments, int(sample.time_ms[cut])
    overall, anyone = MomentTable.empty(), np.full(len(sample), UNKNOWN)
    overall.observe(anyone[:cut], anyone[:cut], train.time_ms, train.listen_s, settings)
    groups: dict[GroupingMethod | None, Grouped] = {
        None: Grouped(anyone, anyone, overall.look_up(anyone, anyone, cut_ms, sample.listen_s, settings))
    }

    fits = {}
    for name, label in design.grouping_labels().items():
        method = plan.groupings[name].method
        user_keys, item_keys = method.keys(sample.user, sample.item, sample.feature_values)
        history = history_rows(train.time_ms, user_keys[:cut], item_keys[:cut], train.listen_s)
        try:
            found = regroup(method, history, Clusters.empty(1), Clusters.empty(1), settings)
        except LongplayError as error:
            raise LongplayError(f"{label} cannot be made. {error}") from None
        users, items = found.users.of(user_keys), found.items.of(item_keys)
        groups[method] = Grouped(users, items, found.fitted.look_up(users, items, cut_ms, sample.listen_s, settings))
        explained = _explained(found, method.overfits, users, items, sample, cut, settings)
        fits[name] = GroupingFit(label, found.users.count, found.items.count, *explained)

    def earned(name: str) -> Floats:
        reward = plan.rewards[name]
        group = groups[plan.groupings[reward.grouping].method if reward.grouping else None]
        if not isinstance(reward, CalibratedReward):
            return reward(Listening(sample.listen_s, sample.signals), group.moments)
        table = CalibrationTable.empty(int(group.users.max()) + 2, int(group.items.max()) + 2)
        target = np.where(np.arange(len(sample)) < cut, earned(reward.target), np.nan)
        relative = relative_time(sample.listen_s, group.moments.mean_s)
        return table.observe(group.users, group.items, sample.time_ms, relative, target, settings.half_life)

    return {name: earned(name) for name in design.labels}, fits


def _explained(
    found: Regrouping, overfits: bool, users: Ints, items: Ints, sample: Sample, cut: int, settings: MomentSettings
) -> tuple[float | None, float | None]:
    """R² of log(1 + seconds) on the test streams: by the service's running means, and by the training part's."""
    log_s, time_ms, cut_ms = np.log1p(sample.listen_s), sample.time_ms, int(sample.time_ms[cut])
    streamed, anyone = log_s[cut:] > 0, np.full(cut, UNKNOWN)
    actual = log_s[cut:][streamed]
    if len(np.unique(actual)) < 2:
        return None, None
    fitted, running = MomentTable.empty(found.users.count, found.items.count), MomentTable.empty()
    fitted.observe(users[:cut], items[:cut], time_ms[:cut], log_s[:cut], settings)
    running.observe(anyone, anyone, time_ms[:cut], log_s[:cut], settings)
    running.regroup(fitted, found.kept, overfits, cut_ms, settings)

    def share(predicted: Moments) -> float:
        return float(1 - np.mean((actual - predicted.mean_s[streamed]) ** 2) / actual.var())

    return (
        share(running.observe(users[cut:], items[cut:], time_ms[cut:], log_s[cut:], settings)),
        share(fitted.look_up(users[cut:], items[cut:], cut_ms, log_s[cut:], settings)),
    )
