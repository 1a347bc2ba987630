"""The stored name of every field of every stored type. A field that lost its name would load as its default.

`python -m tests.support.stored_names` adds the new ones to the list. A name leaves it only with a migration.
"""

from pathlib import Path

from msgspec import inspect

from longplay.bandit.snapshot import Snapshot
from longplay.config.agent_settings import AgentSettings
from longplay.groups.lookup import FrozenMoments
from longplay.rewards.outcomes import RewardRows
from longplay.schemas.packed import Events, Examples, ForgetRequest, ShardOutcomes
from longplay.schemas.rollout import RampStep
from longplay.stages.learn_processor import LearnProcessorState
from longplay.stages.match_processor import MatchProcessorState
from longplay.stages.reward.grouping import JobResults
from longplay.stages.reward_processor import RewardProcessorState
from longplay.state.checkpoint_log import Manifest
from longplay.state.model_registry import _Piece
from longplay.state.promotions import Promotion
from longplay.state.restore_points import Commit, Part

LIST = Path(__file__).parents[1] / "state/stored_names.txt"
STORED = {
    "events": Events,
    "examples": Examples,
    "manifest": Manifest,
    "outcomes": ShardOutcomes,
    "rewarded": RewardRows,
    "match": MatchProcessorState,
    "reward": RewardProcessorState,
    "jobs": JobResults,
    "learn": LearnProcessorState,
    "snapshot": Snapshot,
    "piece": _Piece,
    "promotion": Promotion,
    "step": RampStep,
    "settings": AgentSettings,
    "forget": ForgetRequest,
    "clusters": FrozenMoments,
    "restore": Part | Commit,
}


def paths(kind, path):
    """As in `learn.judge.verdicts`. A tagged type adds its tag, and a type that is stored as an array its places."""
    if getattr(kind, "tag", None):
        yield (path := f"{path}<{kind.tag}>")
    for place, field in enumerate(getattr(kind, "fields", ())):
        by_place = isinstance(kind, inspect.NamedTupleType) or getattr(kind, "array_like", False)
        yield (inner := f"{path}.{place if by_place else field.encode_name}")
        yield from paths(field.type, inner)
    for name in "type", "item_type", "value_type":
        if hasattr(kind, name):
            yield from paths(getattr(kind, name), path)
    for member in getattr(kind, "types", getattr(kind, "item_types", ())):
        yield from paths(member, path)


def stored_names():
    return {path for name, kind in STORED.items() for path in paths(inspect.type_info(kind), name)}


if __name__ == "__main__":
    LIST.write_text("".join(f"{name}\n" for name in sorted(stored_names() | set(LIST.read_text().split()))))
