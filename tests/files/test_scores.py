"""The columns of a table that `[log] scores` names."""

import json

import pytest

from harness.events import at
from harness.running import plan_of
from longplay.files import open_log
from longplay.schemas.errors import SettingsError
from longplay.schemas.records import Form
from tests.support.logs import PLAIN


def test_they_are_the_shown_items_scores_and_a_cell_that_is_no_number_rejects_its_row(tmp_path):
    cells = ["-0.5,1e-7", ",2", "high,3"]
    rows = [f"u,a,{at(n)},0,jazz,{each}\n" for n, each in enumerate(cells)]
    (tmp_path / "log.csv").write_text('user,item,time,ms,genre,ctr,"a ""b"""\n' + "".join(rows))
    plan = plan_of(PLAIN + "features = ['genre']\nscores = ['ctr', 'a \"b\"']")
    with open_log([tmp_path / "log.csv"], plan, at(10**7)) as log:
        records = log.read(0, len(log))
    shown = [json.loads(value)["candidates"] for form, value in records if form == Form.IMPRESSION]
    assert shown == [
        [{"id": "a", "features": {"genre": "jazz"}, "scores": {"ctr": ctr, 'a "b"': other}}]
        for ctr, other in [(-0.5, 1e-7), (None, 2)]
    ]
    assert any(b"It must be a number" in value for _, value in records)


def test_scores_that_only_the_shown_candidate_would_have_are_refused():
    with pytest.raises(SettingsError, match="Only the shown item would have those scores"):
        plan_of(PLAIN + 'scores = ["ctr"]\ncandidates = "all"')
