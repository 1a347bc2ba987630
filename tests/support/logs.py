"""What the reader makes of a file, before any stage sees it."""

import json
from dataclasses import dataclass

from harness.events import DAY, at
from harness.running import plan_of
from longplay.files import open_log
from longplay.schemas.records import Form

PLAIN = '[log]\nuser = "user"\nms_played = "ms"\n'


@dataclass
class Read:
    impressions: list
    ends: list
    letters: list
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
    forms = Form.IMPRESSION, Form.STREAM_END, Form.DEAD_LETTER
    values = ([json.loads(value) for form, value in records if form is wanted] for wanted in forms)
    return Read(*values, filtered=sum(form is None for form, _ in records), warnings=log.warnings)


def read_log(folder, content, settings=PLAIN, name="log.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_paths([folder / name], settings)
