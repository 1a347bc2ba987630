"""This module writes a stage's output as the JSON records of the public topics, or the lines of a backtest's files."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import repeat
from typing import Any, Literal

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from longplay.rewards.moments import UNKNOWN, Moments
from longplay.rewards.outcomes import RewardRows
from longplay.schemas.alerts import Alert
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.results import GroupMoments, Reward
from longplay.schemas.summary import SummaryRecord
from longplay.stages.processor import Output

PublicTopic = Literal["rewards", "dead_letters", "alerts", "monitor"]
Keyed = list[tuple[bytes, bytes]]

_encode = msgspec.json.Encoder().encode


def public_records(output: Output) -> Iterator[tuple[PublicTopic, Keyed]]:
    """Yields each topic's records. Those with one key have one content, so a reader can drop repeats by key."""
    if output.rewarded:
        yield "rewards", reward_records(output.rewarded.public())
    if output.dead_letters:
        yield "dead_letters", [_by_content("dead-letter", letter) for letter in output.dead_letters]
    if output.alerts:
        yield "alerts", alert_records(output.alerts)
    if output.monitor:
        yield "monitor", [_by_content(_monitor_kind(record), record) for record in output.monitor]


def _monitor_kind(record: msgspec.Struct) -> object:
    return summary_key(record.agent) if isinstance(record, SummaryRecord) else record.__struct_config__.tag


def alert_records(alerts: list[Alert]) -> Keyed:
    return [(alert.id.encode(), _encode(alert)) for alert in alerts]


def summary_key(agent: str) -> str:
    """Returns how the keys of an agent's summaries start."""
    return f"summary/{agent}"


def reward_records(rows: RewardRows) -> Keyed:
    stamps = np.datetime_as_string(rows.time_ms.astype("datetime64[ms]"), timezone="UTC").tolist()
    anyone = np.full(len(rows), UNKNOWN)
    # Fields go by position, in the order of `Reward`, since this runs for every impression.
    rewards = map(
        Reward,
        rows.impression,
        [stamp.replace(".000Z", "Z") for stamp in stamps],
        rows.user,
        rows.item,
        rows.listen_s.tolist(),
        _by_row({name: values.tolist() for name, values in rows.rewards.items()}, len(rows)),
        _by_row({name: _moments(*columns) for name, columns in rows.groups.items()}, len(rows)),
        _moments(anyone, anyone, *rows.overall),
        repeat(True) if rows.is_unseen is None else (~rows.is_unseen).tolist(),
    )
    return [(reward.impression.encode(), _encode(reward)) for reward in rewards]


def _moments(users: Ints, items: Ints, mean_s: Floats, std_s: Floats) -> list[GroupMoments]:
    """Returns each row's cell and moments. A NaN is written as null."""
    gamma = Moments(mean_s, std_s).gamma
    return list(map(GroupMoments, _labels(users), _labels(items), mean_s.tolist(), std_s.tolist(), gamma.tolist()))


def _labels(clusters: Ints) -> list[int | None]:
    return [None if label == UNKNOWN else label for label in clusters.tolist()]


def _by_row(columns: dict[str, list[Any]], size: int) -> Iterable[Any]:
    """Returns a struct for each row, which is written as a dict and is quicker to make."""
    return map(_row_type(tuple(columns)), *columns.values()) if columns else repeat({}, size)


@lru_cache(16)
def _row_type(names: tuple[str, ...]) -> type:
    fields = {f"f{n}": name for n, name in enumerate(names)}
    return msgspec.defstruct("Row", list(fields), rename=fields, gc=False)


def _by_content(kind: object, record: msgspec.Struct) -> tuple[bytes, bytes]:
    value = _encode(record)
    return f"{kind}/{xxh3_64_hexdigest(value)}".encode(), value
