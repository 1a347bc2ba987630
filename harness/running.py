"""Running the embedded pipeline, and the command, in this process."""

import json
import tempfile
import time
import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import msgspec
from msgspec.structs import replace
from typer.testing import CliRunner

from harness.events import write_log
from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.bandit.policy import metric_model
from longplay.cli.main import app
from longplay.config.loading import read_settings
from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.schemas.packing import encode
from longplay.streams.public import public_records


def plan_of(settings=""):
    return Plan(read_settings(tomllib.loads(settings)))


@dataclass
class Run:
    records: dict
    """The keys and values of each public topic."""
    summary: dict
    snapshots: dict
    """The last of each policy and ring index."""
    learn_states: list = field(repr=False)
    feature_store: object = field(repr=False)

    @cached_property
    def models(self):
        """Each policy's whole state, as bytes: scaler, weights, optimiser and snapshots.

        They are encoded only when asked for, since that takes as long as the rest of a short run.
        """
        return models_of(self.learn_states)

    def __eq__(self, other):
        compared = attrgetter("records", "summary", "models", "snapshots")
        return compared(self) == compared(other)

    def values(self, topic):
        return [json.loads(value) for _, value in self.records[topic]]

    @property
    def listen_s(self):
        return {reward["impression"]: reward["listen_s"] for reward in self.values("rewards")}


def models_of(learn_states):
    """Each declared policy with its own models, whichever others share them."""
    return {
        name: encode((replace(policy, models={}), {reward: learn.models[n] for reward, n in policy.models.items()}))
        for learn in (state.learn for state in learn_states)
        for name, policy in learn.policies.items()
        if not name.startswith(metric_model(""))
    }


def run_files(paths, plan, **options):
    pipeline = Pipeline(plan, b"key")
    records = defaultdict(list)
    snapshots = {}
    with open_log(paths, plan, int(time.time() * 1000)) as log:
        for output in backtest(log, pipeline, **options):
            for topic, keyed in public_records(output):
                records[topic] += keyed
            snapshots |= {(snapshot.policy, ring_index): snapshot for snapshot, ring_index in output.snapshots}
    learn_states = [learner.save() for learner in pipeline.learners.values()]
    return Run(records, msgspec.to_builtins(pipeline.summary()), snapshots, learn_states, pipeline.feature_store)


def run(events, settings="", **options):
    with tempfile.TemporaryDirectory() as folder:
        return run_files([write_log(Path(folder) / "log.jsonl", events)], plan_of(settings), **options)


def longplay(*arguments, variables=None):
    return CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
