"""This module keeps a rollout from judging a policy by what it served before its exploration changed."""

from collections.abc import Mapping

import numpy as np

from longplay.schemas.columns import Array
from longplay.schemas.packed import Examples


def is_after_changes(examples: Examples, changed_ms: Mapping[str, int]) -> Array:
    """Returns whether each impression was shown once both arms of its rollout had today's exploration."""
    is_after = np.ones(len(examples), bool)
    if examples.assignments is None or all(time_ms <= examples.time_ms[0] for time_ms in changed_ms.values()):
        return is_after
    for code, assignment in enumerate(examples.assignments.values):
        is_own = examples.assignments.codes == code
        for policy in changed_ms.keys() & {assignment.policy, assignment.control}:
            is_after[is_own & (examples.time_ms < changed_ms[policy])] = False
    return is_after
