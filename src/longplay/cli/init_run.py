"""`longplay init`: a settings file to start from."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from longplay.cli.display import as_json
from longplay.cli.text import printable
from longplay.config.settings import DEFAULT_DEFINITIONS, JoinSettings
from longplay.files.guessing.guess import Choice, Guess
from longplay.files.guessing.logs import guess_log
from longplay.files.json_events import signal_names
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MAX_SIGNALS
from longplay.schemas.setting_types import SettingsTable

_ABOUT = {
    "groupings": "Kinds of user and of item, within which a reward may compare listening times.",
    "rewards": "What counts as success. Declaring any grouping, reward or policy removes all these defaults.",
    "policies": "A bandit is trained on each policy's reward, and all are judged on the same metrics.",
    "success": "the log has no listening time, so a signal stands in for it",
    "taste": "co-clusters of who listens to what",
    "stream_30s": "30 seconds or more",
    "above_mean": "at least as long as the mean stream",
    "engaged": "at least as long as the mean stream of its co-cluster",
}
_WANTED = "like|save|share|follow|comment|forward"
_NEEDED = {
    "item": "what was shown or played",
    "time": "when it was shown",
    "ms_played": "how long it was played; or seconds_played",
}


def run_init(logs: Sequence[Path], config: Path, force: bool, as_document: bool) -> None:
    if config.exists() and any(map(config.samefile, logs)):
        raise LongplayError(f"{config} is the log. --config names the settings file to write.")
    if config.exists() and not force:
        raise LongplayError(f"{config} exists. Name another file with --config, or replace it with --force.")
    guess, files, is_whole = guess_log(logs) if logs else (None, [], True)
    if guess:
        guess.suggested = {key: os.path.relpath(path, config.parent) for key, path in guess.suggested.items()}
    section = list(_log_section(guess)) if guess else []
    signals = guess.signals if guess else list(dict.fromkeys(name for file in files for name in signal_names(file)))
    definitions = _definitions(signals[:MAX_SIGNALS], guess.only_signal if guess else None)
    config.write_text(_as_text("\n".join([*section, *definitions])), encoding="utf-8")
    names = ", ".join(map(str, logs))
    fitting = logs if is_whole else [file.path for file in files]
    command = shlex.join(["longplay", "backtest", *(list(map(str, fitting)) or ["LOG"]), "--config", str(config)])
    if as_document:
        print(as_json({"config": _as_text(str(config)), **_described(guess)}))
    else:
        events = [f"{names} holds events, which need no [log] section."] if logs and not guess else []
        advice = [] if guess and guess.missing else [f"{'Check it, then run' if guess else 'Run'}: {command}"]
        print(*(printable(_as_text(line)) for line in [*section, *events, f"Wrote {config}.", *advice]), sep="\n")
    if guess and guess.missing:
        raise LongplayError(f"No column of {names} looks like {' or '.join(guess.missing)}. Fill that in, in {config}.")


def _as_text(text: str) -> str:
    """Under an ASCII locale, Python keeps the accents of a path as bytes."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _described(guess: Guess | None) -> dict[str, object]:
    if guess is None:
        return {"log": None, "missing": [], "unused": [], "checks": [], "suggested": {}}
    settings, columns = ({key: each.value for key, each in part.items()} for part in (guess.settings, guess.columns))
    doubts = [f"{key}: {each.why}" for key, each in (guess.settings | guess.columns).items() if "CHECK" in each.why]
    return {
        "log": {**settings, "columns": columns},
        "missing": guess.missing,
        "unused": guess.unused,
        "checks": list(map(_as_text, doubts + guess.warnings)),
        "suggested": {key: _as_text(path) for key, path in guess.suggested.items()},
    }


def _log_section(guess: Guess) -> Iterator[str]:
    yield f"[log]  # guessed from {guess.rows:,} rows"
    yield from _lines(guess.settings)
    for key in guess.missing:
        yield f'# {key} = "COLUMN"  # FILL IN: {_NEEDED[key]}'
    if guess.only_signal:
        yield f'# ms_played = "COLUMN"  # none was found: {_NEEDED["ms_played"]}'
    if "user" not in guess.settings:
        yield '# user = "COLUMN"  # without it, every row is a stranger'
    if "propensity" not in guess.settings:
        yield "# Policies are trained, but cannot be judged. For that, name the columns propensity and candidates,"
        yield "# or, only if every item was drawn uniformly at random, set candidates = 20."
    elif "candidates" not in guess.settings:
        yield '# candidates = "all"  # needed to judge policies: "all" items, or the column that lists each row\'s'
    for key, path in guess.suggested.items():
        yield f"# {key} = {_toml(path)}  # their features. Use it if all of them were known before the plays"
    yield from (_comment(f"CHECK: {warning}") for warning in guess.warnings)
    if guess.unused:
        more = f", and {len(guess.unused) - 30} more" * (len(guess.unused) > 30)
        yield _comment(f"Not used: {', '.join(name[:60] for name in guess.unused[:30])}{more}")
    if guess.columns:
        yield from ("", "[log.columns]", *_lines(guess.columns))
    yield ""


def _definitions(signals: list[str], only_signal: str | None) -> Iterator[str]:
    yield from ("[join]", f'window = "{JoinSettings().window}"  # how long after an impression listening counts', "")
    sections: dict[str, dict[str, SettingsTable]] = {name: dict(each) for name, each in DEFAULT_DEFINITIONS.items()}
    first = "stream_30s"
    baseline = "baseline"
    if only_signal:
        signals = signals[1:]
        first = "success"
        baseline = "learned"
        sections = {
            "rewards": {first: {"kind": "signal", "signal": only_signal}},
            "policies": {baseline: {"reward": first}, "uniform": {"explore": "uniform"}},
        }
    defaults = set(sections["rewards"])
    rewards = sections["rewards"]
    for signal in signals:
        name = re.sub(r"[^A-Za-z0-9]+", "_", signal).strip("_")[:32] or "signal"
        rewards[f"{name}--{len(rewards)}" if name in rewards else name] = {"kind": "signal", "signal": signal}
    for section, definitions in sections.items():
        yield _comment(_ABOUT[section])
        for name, table in definitions.items():
            about = section == "groupings" or (section == "rewards" and name in defaults)
            yield f"[{section}.{name}]" + (f"  {_comment(_ABOUT[name])}" if about else "")
            yield from (*_lines({key: Choice(value) for key, value in table.items()}), "")
    yield from _goal([name for name in rewards if name != first], first, baseline)
    yield from ("# [kafka]", '# bootstrap.servers = "localhost:9092"', "")


def _goal(others: list[str], guardrail: str, baseline: str) -> Iterator[str]:
    """Only an offer, since no log says what a team wants."""
    wanted = [name for name in others if re.search(_WANTED, name, re.IGNORECASE)]
    for metric in [*wanted, *(name for name in reversed(others) if "skip" not in name.lower())][:1]:
        yield "# To get a policy that is tuned to your goal, and a verdict on it, check these lines and uncomment them."
        yield from (
            "# [goal]",
            f'# metric = "{metric}"  # what you want more of',
            f"# guardrails = {{ {guardrail} = 0.05 }}  # may fall by 5% at most",
            f'# baseline = "{baseline}"',
            "#",
            "# [policies.tuned]",
            '# blend = "auto"',
            f'# among = ["{guardrail}", "{metric}"]',
            "",
        )


def _lines(choices: Mapping[str, Choice]) -> Iterator[str]:
    for key, (value, why) in choices.items():
        line = f"{key} = {_toml(value)}"
        yield f"{line:<34}  {_comment(why)}" if why else line


def _toml(value: str | list[str]) -> str:
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> str:
    """A line break in a column's name must not start a setting."""
    return "# " + "".join(letter if letter.isprintable() else " " for letter in _as_text(text))
