"""This module runs `longplay init`, which writes a settings file to start from."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from longplay.cli.display import as_json
from longplay.cli.text import printable
from longplay.config.settings import DEFAULT_DEFINITIONS, JoinSettings
from longplay.files.json_events import signal_names
from longplay.guessing.draft import Choice, Guess
from longplay.guessing.logs import LogGuess, guess_log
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
"""A pattern for the names of signals that a team is likely to want more of."""
_UNUSED_NAMED = 30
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
    found = guess_log(logs) if logs else LogGuess(guess=None, files=[], is_whole=True)
    guess = found.guess
    log_section: list[str] = []
    if guess:
        guess.suggested = {key: os.path.relpath(path, config.parent) for key, path in guess.suggested.items()}
        log_section = list(_log_section(guess))
    definitions = _definitions(_signals(found)[:MAX_SIGNALS], guess.only_signal if guess else None)
    config.write_text(_as_text("\n".join([*log_section, *definitions])), encoding="utf-8")
    if as_document:
        print(as_json({"config": _as_text(str(config)), **_described(guess)}))
    else:
        for line in [*log_section, *_advice(logs, found, config)]:
            print(printable(_as_text(line)))
    if guess and guess.missing:
        missing = " or ".join(guess.missing)
        raise LongplayError(f"No column of {_joined(logs)} looks like {missing}. Fill that in, in {config}.")


def _signals(found: LogGuess) -> list[str]:
    """Returns the names of the log's signals, from a table's columns or else from its events."""
    if found.guess:
        return found.guess.signals
    return list(dict.fromkeys(name for file in found.files for name in signal_names(file)))


def _advice(logs: Sequence[Path], found: LogGuess, config: Path) -> Iterator[str]:
    """Yields the lines that say what was written, and what to run next."""
    guess = found.guess
    if logs and not guess:
        yield f"{_joined(logs)} holds events, which need no [log] section."
    yield f"Wrote {config}."
    if guess and guess.missing:
        return
    fitting = logs if found.is_whole else [file.path for file in found.files]
    arguments = [str(path) for path in fitting] or ["LOG"]
    command = shlex.join(["longplay", "backtest", *arguments, "--config", str(config)])
    yield f"Check it, then run: {command}" if guess else f"Run: {command}"


def _joined(logs: Sequence[Path]) -> str:
    return ", ".join(map(str, logs))


def _as_text(text: str) -> str:
    """Returns text that can be written as UTF-8. Under an ASCII locale, Python keeps a path's accents as bytes."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _described(guess: Guess | None) -> dict[str, object]:
    """Returns the guess as `--json` prints it."""
    if guess is None:
        return {"log": None, "missing": [], "unused": [], "checks": [], "suggested": {}}
    settings = {key: choice.value for key, choice in guess.settings.items()}
    columns = {key: choice.value for key, choice in guess.columns.items()}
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
    for warning in guess.warnings:
        yield _comment(f"CHECK: {warning}")
    if guess.unused:
        unused = ", ".join(name[:60] for name in guess.unused[:_UNUSED_NAMED])
        if len(guess.unused) > _UNUSED_NAMED:
            unused += f", and {len(guess.unused) - _UNUSED_NAMED} more"
        yield _comment(f"Not used: {unused}")
    if guess.columns:
        yield ""
        yield "[log.columns]"
        yield from _lines(guess.columns)
    yield ""


def _definitions(signals: list[str], only_signal: str | None) -> Iterator[str]:
    """Yields the lines of every section but `[log]`. `only_signal` stands in for missing listening time."""
    sections: dict[str, dict[str, SettingsTable]]
    if only_signal:
        signals = signals[1:]
        main_reward = "success"
        baseline = "learned"
        sections = {
            "rewards": {main_reward: {"kind": "signal", "signal": only_signal}},
            "policies": {baseline: {"reward": main_reward}, "uniform": {"explore": "uniform"}},
        }
    else:
        main_reward = "stream_30s"
        baseline = "baseline"
        sections = {name: dict(each) for name, each in DEFAULT_DEFINITIONS.items()}
    rewards = sections["rewards"]
    default_rewards = set(rewards)
    _add_signal_rewards(rewards, signals)

    yield "[join]"
    yield f'window = "{JoinSettings().window}"  # how long after an impression listening counts'
    yield ""
    for section, definitions in sections.items():
        yield _comment(_ABOUT[section])
        for name, table in definitions.items():
            header = f"[{section}.{name}]"
            is_explained = section == "groupings" or (section == "rewards" and name in default_rewards)
            yield f"{header}  {_comment(_ABOUT[name])}" if is_explained else header
            yield from _lines({key: Choice(value) for key, value in table.items()})
            yield ""
    if metric := _likely_goal([name for name in rewards if name != main_reward]):
        yield from _goal_section(metric, guardrail=main_reward, baseline=baseline)
    yield "# [kafka]"
    yield '# bootstrap.servers = "localhost:9092"'
    yield ""


def _add_signal_rewards(rewards: dict[str, SettingsTable], signals: list[str]) -> None:
    """Adds a reward for each signal, under a name that is valid and free."""
    for signal in signals:
        name = re.sub(r"[^A-Za-z0-9]+", "_", signal).strip("_")[:32] or "signal"
        if name in rewards:
            name = f"{name}--{len(rewards)}"
        rewards[name] = {"kind": "signal", "signal": signal}


def _likely_goal(rewards: list[str]) -> str | None:
    """Returns the first reward whose name sounds wanted, or else the last that is not about skips."""
    for name in rewards:
        if re.search(_WANTED, name, re.IGNORECASE):
            return name
    return next((name for name in reversed(rewards) if "skip" not in name.lower()), None)


def _goal_section(metric: str, guardrail: str, baseline: str) -> list[str]:
    """Returns a goal as comments. It is only an offer, since no log says what a team wants."""
    return [
        "# To get a policy that is tuned to your goal, and a verdict on it, check these lines and uncomment them.",
        "# [goal]",
        f'# metric = "{metric}"  # what you want more of',
        f"# guardrails = {{ {guardrail} = 0.05 }}  # may fall by 5% at most",
        f'# baseline = "{baseline}"',
        "#",
        "# [policies.tuned]",
        '# blend = "auto"',
        f'# among = ["{guardrail}", "{metric}"]',
        "",
    ]


def _lines(choices: Mapping[str, Choice]) -> Iterator[str]:
    for key, (value, why) in choices.items():
        line = f"{key} = {_toml(value)}"
        yield f"{line:<34}  {_comment(why)}" if why else line


def _toml(value: str | list[str]) -> str:
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> str:
    """Returns a comment of one line, since a line break in a column's name must not start a setting."""
    return "# " + "".join(letter if letter.isprintable() else " " for letter in _as_text(text))
