"""What the reader makes of a file, before any stage sees it."""

import json
from dataclasses import dataclass

import numpy as np

from harness.events import DAY, at
from harness.running import plan_of
from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.features.scan import CANDIDATE
from longplay.files import open_log
from longplay.schemas.records import Form

PLAIN = '[log]\nuser = "user"\nms_played = "ms"\n'


@dataclass
class Read:
    impressions: list
    ends: list
    letters: list
    items: list
    users: list
    filtered: int
    warnings: list

    def each(self, field):
        return [impression[field] for impression in self.impressions]

    @property
    def played(self):
        return [end["ms_played"] for end in self.ends]


def read_paths(paths, settings=PLAIN):
    with open_log(paths, plan_of(settings), at(365 * DAY)) as log:
        records = [record for batch in log.batches() for record in batch.records]
    forms = Form.IMPRESSION, Form.STREAM_END, Form.DEAD_LETTER, Form.ITEM, Form.USER
    values = ([json.loads(value) for form, value in records if form is wanted] for wanted in forms)
    return Read(*values, filtered=sum(form is None for form, _ in records), warnings=log.warnings)


def read_log(folder, content, settings=PLAIN, name="log.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_paths([folder / name], settings)


def hashed_sets(examples):
    """For each example, the words of its context and of each of its candidates, in no order."""
    sets = examples.candidate_sets
    found = []
    for row in sets.features[sets.number].as_bytes():
        words = np.frombuffer(row, np.uint64)
        found.append([sorted(part.tolist()) for part in np.split(words, np.flatnonzero(words & np.uint64(CANDIDATE)))])
    return found


def features_learned(paths, settings="", **options):
    """The `hashed_sets` that the learners of a backtest get."""
    plan = plan_of(settings)
    with open_log(paths, plan, at(365 * DAY)) as log:
        outputs = list(backtest(log, Pipeline(plan, b"key"), **options))
    return [each for output in outputs if output.examples for each in hashed_sets(output.examples)]
