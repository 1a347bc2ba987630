"""Chooses the restore point that a rebuild starts from."""

from collections.abc import Callable, Mapping, Sequence

from longplay.schemas.errors import LongplayError
from longplay.schemas.packed import Excluded
from longplay.schemas.times import NEVER_MS, rfc3339
from longplay.state.restore_points import Part, RestoreIndex

Parts = dict[str, Part]
"""A restore point: each agent's part, by the agent's name."""


def choose_start(
    index: RestoreIndex,
    first_examples_ms: Mapping[str, int | None],
    has_input: Callable[[Part], bool],
    earlier: Sequence[Excluded],
    new: Excluded | None,
) -> Parts:
    """Returns the newest restore point that has learned from no excluded impression or, with no new range, the oldest.

    `first_examples_ms` has the time of each learner's first example. One that began after a restore point needs no part
    in it. `has_input` says whether Kafka still has all the outcomes that follow reward's part.
    """

    def is_whole(parts: Parts) -> bool:
        if "reward" not in parts or not has_input(parts["reward"]):
            return False
        absent = (first_ms for agent, first_ms in first_examples_ms.items() if agent not in parts)
        return all(first_ms is None or first_ms >= parts["reward"].time_ms for first_ms in absent)

    whole = [parts for parts in index.parts.values() if is_whole(parts)]
    usable = [parts for parts in whole if all(_lacks(parts, excluded) for excluded in earlier)]
    if not usable:
        raise LongplayError(
            "There is no restore point to rebuild from, so nothing was changed. Workers write one when they first"
            " start, and then daily. Start them all, let them catch up, and stop them again."
        )
    if new is None:
        return usable[0]
    before = [parts for parts in usable if _lacks(parts, new)]
    if not before:
        reach_ms = min(max(part.time_ms for part in parts.values()) for parts in usable)
        cure = "Give that time as --from, or backfill" if reach_ms < new.to_ms else "Backfill"
        raise LongplayError(
            f"The range starts at {rfc3339(new.from_ms)}, and the oldest restore point has learned from all before"
            f" {rfc3339(reach_ms)}, so nothing was changed. {cure} a new namespace from a log without the range."
        )
    # The last rebuild may have given a new reward older traffic, which the restore points before it do not have.
    return before[-1] if before[-1]["reward"].id >= max(index.commits, default=NEVER_MS) else before[0]


def _lacks(parts: Parts, excluded: Excluded) -> bool:
    """Returns whether no agent's part has learned from an excluded range."""
    return all(
        part.time_ms <= excluded.from_ms or any(each.made_ms == excluded.made_ms for each in part.excluded)
        for part in parts.values()
    )
