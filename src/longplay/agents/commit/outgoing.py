"""A stateful agent's outputs, encoded and gathered, so that many small steps share one round trip."""

import logging
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from longplay.monitor.logs import log_alert
from longplay.schemas.packed import Outcomes, ShardOutcomes
from longplay.schemas.packing import Divisible, pack, pack_in_parts
from longplay.schemas.rollout import share_text
from longplay.schemas.summary import EstimateRecord
from longplay.stages.processor import Output
from longplay.state.model_registry import skipped_record, snapshot_records, step_record
from longplay.state.storage import Pair
from longplay.streams.public import Keyed, public_records

log = logging.getLogger(__name__)

_SEND_BYTES = 8 * 2**20
_SEND_OUTCOMES = 8192


class Outgoing:
    """The records of one round of sending.

    It takes outputs until they end or are many, or until one has finished a job or asks for a restore point.
    """

    def __init__(self, outputs: Iterator[Output]) -> None:
        self.public: dict[str, Keyed] = defaultdict(list)
        self.private: dict[str, list[Pair]] = defaultdict(list)
        """The records for the internal topics, under "outcomes", "rewarded", "examples", "models" and "history"."""
        self.job_finished = False
        self.last = True
        """Whether the outputs have ended."""
        self._size = 0
        self.restore_point: int | None = None
        closed: list[ShardOutcomes] = []
        rows = 0
        for output in outputs:
            self._add(output)
            if output.outcomes is not None and output.outcomes.catalogue is not None:
                self._add_outcomes(closed)
                closed = []
                self._add_private("outcomes", [(None, pack(output.outcomes))])  # the join has cut it to fit
            elif output.outcomes is not None:
                closed.append(output.outcomes)
                rows += len(output.outcomes)
            full = self._size >= _SEND_BYTES or rows >= _SEND_OUTCOMES
            if full or output.job_finished or output.restore_point is not None:
                self.job_finished = output.job_finished
                self.restore_point = output.restore_point
                self.last = False
                break
        self._add_outcomes(closed)

    def _add_outcomes(self, closed: list[ShardOutcomes]) -> None:
        """Adds a shard's outcomes as one batch, since each record costs the one agent that merges all shards."""
        if not closed:
            return
        last = closed[-1]
        outcomes = Outcomes.concat([each.outcomes for each in closed if len(each)] or [last.outcomes])
        self._add_batch("outcomes", ShardOutcomes(outcomes=outcomes, until_ms=last.until_ms, counters=last.counters))

    def _add(self, output: Output) -> None:
        for alert in output.alerts:
            log_alert(alert)
        for topic, records in public_records(msgspec.structs.replace(output, rewarded=None)):
            self.public[topic] += records
            self._size += sum(len(value) for _, value in records)
        if output.rewarded:
            self._add_batch("rewarded", output.rewarded.public())
        if output.examples is not None:
            self._add_batch("examples", output.examples)
        for snapshot, ring_index in output.snapshots:
            self._add_private("models", list(snapshot_records(snapshot, ring_index)))
        for step in output.ramp_steps:
            log.info("The ramp %s goes to %s.", step.id, share_text(step.share))
            self._add_private("models", [step_record(step)])
        if output.skipped_until_ms is not None:
            self._add_private("models", [skipped_record(output.skipped_until_ms)])
        periods = [record for record in output.monitor if isinstance(record, EstimateRecord) and record.final]
        self._add_private("history", [(None, msgspec.json.encode(record)) for record in periods])

    def _add_batch(self, topic: str, batch: Divisible) -> None:
        self._add_private(topic, [(None, part) for part in pack_in_parts(batch)])

    def _add_private(self, topic: str, records: list[Pair]) -> None:
        if records:
            self.private[topic] += records
            self._size += sum(len(value or b"") for _, value in records)
