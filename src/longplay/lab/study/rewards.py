"""Groups and moments fitted on the training part alone, and the rewards that they give every impression."""

import numpy as np

from longplay.groups.clusters import Clusters
from longplay.groups.counts import cells_of, held_out_errors
from longplay.groups.methods import GroupingMethod
from longplay.lab.study.design import Design
from longplay.lab.study.results import GroupingFit
from longplay.lab.study.sample import Sample
from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, Moments, MomentTable
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.errors import LongplayError
from longplay.stages.regroup import history_rows, regroup


def fit_rewards(design: Design, sample: Sample, cut: int) -> tuple[dict[str, Floats], dict[str, GroupingFit]]:
    """The impressions before number `cut` are the training part."""
    plan, train = design.plan, sample[:cut]
    settings, cut_ms = plan.settings.moments, int(sample.time_ms[cut])
    overall, anyone = MomentTable.empty(), np.full(len(sample), UNKNOWN)
    overall.observe(anyone[:cut], anyone[:cut], train.time_ms, train.listen_s, settings)
    moments: dict[GroupingMethod | None, Moments] = {
        None: overall.look_up(anyone, anyone, cut_ms, sample.listen_s, settings)
    }

    fits = {}
    for name, label in design.grouping_labels().items():
        method = plan.groupings[name].method
        user_keys, item_keys = method.keys(sample.user, sample.item, sample.traits)
        history = history_rows(train.time_ms, user_keys[:cut], item_keys[:cut], train.listen_s)
        try:
            found = regroup(method, history, Clusters.empty(1), Clusters.empty(1), settings)
        except LongplayError as error:
            raise LongplayError(f"{label} cannot be made. {error}") from None
        users, items = found.users, found.items
        moments[method] = found.fitted.look_up(
            users.of(user_keys), items.of(item_keys), cut_ms, sample.listen_s, settings
        )
        cells = cells_of((users, items), user_keys[cut:], item_keys[cut:])
        fits[name] = GroupingFit(label, users.count, items.count, _explained(cells, sample.listen_s[cut:]))

    listening, rewards = Listening(sample.listen_s, sample.signals), {}
    for name in design.labels:
        reward = plan.rewards[name]
        rewards[name] = reward(listening, moments[plan.groupings[reward.grouping].method if reward.grouping else None])
    return rewards, fits


def _explained(cells: Ints, listen_s: Floats) -> float | None:
    log_s = np.log1p(listen_s[listen_s > 0])
    if len(np.unique(log_s)) < 2:
        return None
    return float(1 - held_out_errors(cells[listen_s > 0], log_s).mean() / log_s.var())
