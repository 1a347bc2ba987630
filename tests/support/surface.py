"""All that is public, a line for each part. `python -m tests.support.surface` adds what is new to the record."""

import inspect
import json
import re
from pathlib import Path
from unittest.mock import MagicMock

import msgspec
import typer
from msgspec import structs

import longplay
from harness.running import plan_of
from longplay.agents.worker.metrics import Metrics
from longplay.bandit.exploration import EXPLORATIONS
from longplay.bandit.models import BUILT_IN
from longplay.cli.main import app
from longplay.config.definitions import REWARD_KINDS
from longplay.config.groupings import Timing
from longplay.config.log_settings import PlaySettings
from longplay.config.policies import PolicyKeys
from longplay.config.settings import DEFAULT_DEFINITIONS, Settings
from longplay.groups.methods import METHODS
from longplay.schemas.study import Study
from longplay.serving.decision_route import DecisionRoute
from longplay.shadow.verdicts.goal import GoalSettings
from longplay.streams.commands.promote import Live
from longplay.streams.commands.publish import Published
from longplay.streams.namespace.topic_checks import TopicReport

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/release/surface.txt"


def _arguments(name, function):
    yield f"python {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {place}"
        if each.name != "self":
            yield f"python {name}({each.replace(annotation=each.empty)}){position}"


def exports():
    for name in longplay.__all__:
        found = getattr(longplay, name)
        if not inspect.isclass(found):
            yield from _arguments(name, found)
            continue
        yield from (f"python {name} is a {base.__name__}" for base in found.__bases__)
        for member, value in vars(found).items():
            if not member.startswith("_") or member in ("__init__", "__enter__"):
                full = f"{name}.{member}"
                yield from _arguments(full, value) if inspect.isfunction(value) else [f"python {full}"]


def commands(command=None, path="longplay"):
    command = command or typer.main.get_command(app)
    for each in command.params:
        default = "" if each.default in (None, False) else f" = {each.default}"
        yield f"command {path} {'/'.join(each.opts)}{' (required)' * each.required}{default}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def setting_tables():
    tables = {field.name: field.type for field in structs.fields(Settings) if field.name not in DEFAULT_DEFINITIONS}
    tables |= {"goal": GoalSettings, "log.plays": PlaySettings, "groupings": Timing, "policies": PolicyKeys}
    for section, key, kinds in (
        ("groupings", "method", METHODS),
        ("rewards", "kind", REWARD_KINDS),
        ("policies", "explore", EXPLORATIONS),
    ):
        tables |= {f"{section} {key}={name}": kind for name, kind in kinds.items()}
    return tables


def settings():
    for place, kind in setting_tables().items():
        yield f"setting [{place}]"
        for field in structs.fields(kind):
            default = field.default_factory() if callable(field.default_factory) else field.default
            yield f"setting [{place}] {field.encode_name}" + (" (required)" if field.required else f" = {default}")
    for name, model in BUILT_IN.items():
        for each in inspect.signature(model).parameters.values():
            yield f"setting [policies model={name}] params.{each.name} = {each.default}"


def _shapes(schema, name):
    """Each field of each record, with its types and its choices."""
    if not isinstance(schema, dict):
        return
    yield from (f"record {name} may be {json.dumps(value)}" for value in schema.get("enum", ()))
    if kind := schema.get("type") or schema.get("$ref", "").rpartition("/")[2]:
        yield f"record {name}: {kind}"
    yield from (f"record {name}.{field} is required" for field in schema.get("required", ()))
    for field, inner in schema.get("properties", {}).items():
        yield from _shapes(inner, f"{name}.{field}")
    for inner in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        yield from _shapes(inner, name)
    for key in "items", "additionalProperties":
        yield from _shapes(schema.get(key), f"{name}[]")


def descriptions():
    """The files in docs/schemas, which another test holds to the code."""
    for path in sorted((ROOT / "docs/schemas").glob("*.json")):
        document = json.loads(path.read_text())
        for name, schema in (document.get("$defs") or document.get("components", {}).get("schemas", {})).items():
            yield from _shapes(schema, name)
        for route, methods in document.get("paths", {}).items():
            for method, operation in methods.items():
                yield from (f"route {method.upper()} {route} gives {status}" for status in operation["responses"])
        yield from (f"topic {channel['address']}" for channel in document.get("channels", {}).values())


def printed():
    """What commands print with --json, other than a summary."""
    for name, schema in msgspec.json.schema_components([Study, Published, Live, TopicReport])[1].items():
        yield from _shapes(schema, name)


def served():
    """The routes beside the one in the OpenAPI file, and the metrics of a worker and of a server."""
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    yield from (f"route GET {path}" for path in re.findall(r'web\.get\("(/(?!dashboard)[^"]*)"', source))
    for registry in Metrics(plan_of()).registry, DecisionRoute(MagicMock()).registry:
        ours = (each for each in registry.collect() if each.name.startswith("longplay_"))
        yield from (f"metric {each.name}: {each.type}" for each in ours if not each.name.endswith("_created"))


def surface():
    return {*exports(), *commands(), *settings(), *descriptions(), *printed(), *served()}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(surface() | recorded())))
