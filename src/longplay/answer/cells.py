"""This module builds the heat map of a policy's lifts by co-cluster."""

from typing import NamedTuple

from longplay.answer.model import CellLift, CellLifts
from longplay.answer.numbers import lift_text, percent, relative_lift, value_text
from longplay.schemas.summary import CellEstimates


class _CellDifference(NamedTuple):
    """A policy's value in one co-cluster, and the value that it is compared with."""

    value: float
    reference: float
    ess: float
    """The smaller of the two's effective samples."""


def cell_lifts(own: CellEstimates, baseline: CellEstimates | None, least_ess: float) -> CellLifts:
    """Builds the lifts over `baseline` or, with none, over what was logged.

    A cell whose effective sample is under `least_ess` is not coloured.
    """
    differences = _differences(own, baseline)
    shares = {
        place: relative_lift(each.value - each.reference, each.reference)
        for place, each in differences.items()
        if each.ess >= least_ess
    }
    most_gain = max((abs(share) for share in shares.values() if share is not None), default=0)
    most_loss = min(most_gain, 1)  # a policy can lose no more than everything
    cells = []
    for (user, item), each in differences.items():
        lift = lift_text(each.value - each.reference, each.reference)
        shade = shares.get((user, item))
        if shade:
            shade /= most_gain if shade > 0 else most_loss
        cell = CellLift(
            user=user,
            item=item,
            lift=lift,
            brief_lift=lift.replace("points", "pt"),
            value=value_text(each.value),
            ess=int(each.ess),
            shade=shade,
        )
        cells.append(cell)
    return CellLifts(cells=cells, scale=[percent(-most_loss), percent(most_gain)] if most_gain else [])


def _differences(own: CellEstimates, baseline: CellEstimates | None) -> dict[tuple[int, int], _CellDifference]:
    """Returns the cells by user and item cluster. One in which the baseline has no estimate is left out."""
    over_logged = {
        (user, item): _CellDifference(value=value, reference=value - lift, ess=ess)
        for user, item, value, lift, ess in zip(own.user, own.item, own.snips, own.lift, own.ess, strict=True)
    }
    if baseline is None:
        return over_logged
    others = _differences(baseline, None)
    return {
        place: _CellDifference(value=each.value, reference=others[place].value, ess=min(each.ess, others[place].ess))
        for place, each in over_logged.items()
        if place in others
    }
