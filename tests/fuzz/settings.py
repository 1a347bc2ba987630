"""Fuzz targets for settings. Each gives a result or a `SettingsError`. Nothing that they name is opened."""

import json
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from longplay.bandit.exploration import EXPLORATIONS
from longplay.config.groupings import Timing
from longplay.config.loading import load_settings
from longplay.config.log_settings import PlaySettings
from longplay.config.plan import Plan
from longplay.config.policies import PolicyKeys
from longplay.config.settings import DEFAULT_DEFINITIONS, Settings
from longplay.groups.methods import METHODS
from longplay.rewards.calibration import CalibratedReward
from longplay.rewards.functions import REWARDS
from longplay.schemas.errors import SettingsError
from longplay.schemas.times import Duration
from longplay.shadow.verdicts.goal import GoalSettings
from tests.fuzz.values import NUMBERS, TEXTS, TIMES, encoded, mutated

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_WORDS = ["1h", "0s", "1ms", "36500d", "36501d", "~", "~nobody-of-this-name/x", "a:b", ".", ":", ".a:b", "taste", "r"]
_WORDS += ["replay", "all", "SSL", "hashed", "probit", "streams", "h:99999", *EXPLORATIONS, *METHODS, *REWARDS]
_LITERALS = ["true", "inf", "-inf", "nan", "0x" + "f" * 5000, "0b1", "1_0", "00:00:00", "[]", "{}", "[nan]", "[[1]]"]
_LITERALS += ["[" * 2000 + "]" * 2000, "{a=" * 400 + "1" + "}" * 400, "{" + "a." * 2000 + "a=1}"]


def _keys(kind):
    return [field.encode_name for field in structs.fields(kind)]


def _table(draw):
    """A section's name, what it needs, and the keys that it may have."""
    sections = [field for field in structs.fields(Settings) if field.name not in (*DEFAULT_DEFINITIONS, "goal")]
    section, kinds = draw.choice(sections), (METHODS, REWARDS, EXPLORATIONS)
    method, reward, way = (draw.choice(list(each)) for each in kinds)
    model = draw.choice(["hashed", "probit"])
    return draw.choice(
        [
            *[(section.name, {}, _keys(section.type))] * 5,
            ("log.plays", {"file": '"f"', "impression": '"i"', "ms_played": '"m"'}, _keys(PlaySettings)),
            ("log.columns", {}, ["a"]),
            ("goal", {"metric": '"r"'}, _keys(GoalSettings)),
            ("goal.guardrails", {}, ["r", "other"]),
            ("policies.mixed.blend", {}, ["r", "other"]),
            ("rewards.likely", {"kind": '"calibrated"', "target": '"r"'}, _keys(CalibratedReward)),
            ("groupings.taste", {"method": f'"{method}"'}, ["method", *_keys(METHODS[method]), *_keys(Timing)]),
            ("rewards.other", {"kind": f'"{reward}"'}, ["kind", *_keys(REWARDS[reward])]),
            ("policies.p", {"explore": f'"{way}"', "reward": '"r"'}, _keys(EXPLORATIONS[way]) + _keys(PolicyKeys)),
            ("policies.q", {"model": f'"{model}"', "reward": '"r"'}, [f"params.{key}" for key in _PARAMS]),
        ]
    )


_PARAMS = "bits", "learning_rate", "eps", "prior_variance"


def _value(draw, depth=0):
    probability = draw.random()
    if probability < 0.4:
        return json.dumps(
            draw.choice(draw.choice([_WORDS, _WORDS, TEXTS, [_duration(draw)]])), ensure_ascii=probability < 0.3
        )
    if probability < 0.9 or depth:
        return draw.choice(draw.choice([NUMBERS[:12], NUMBERS, NUMBERS, TIMES, _LITERALS]))
    return draw.choice(["[{}, {}]", "{{a = {}, b = {}}}"]).format(_value(draw, 1), _value(draw, 1))


def _duration(draw):
    return "".join(draw.choice(NUMBERS) + draw.choice(["", " "]) + draw.choice(list(_UNITS_MS)) for _ in range(2))


def durations(draw):
    """A duration is the sum of its parts, and reads back from its own text."""
    for _ in range(100):
        parts = [(draw.randrange(1000), draw.choice(list(_UNITS_MS))) for _ in range(draw.randint(1, 4))]
        yield (text := draw.choice(["", " "]).join(f"{amount}{unit}" for amount, unit in parts))
        assert Duration(text) == sum(amount * _UNITS_MS[unit] for amount, unit in parts)
        yield (text := draw.choice([_duration(draw), mutated(draw, text.encode()).decode(errors="replace")]))
        try:
            duration = Duration(text)
        except ValueError as error:
            assert str(error).startswith("It must be")  # noqa: PT017
        else:
            assert Duration(str(duration)) == duration


def settings(draw):
    """A file and variables, as far as the plan and the definitions that are stored with the state."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "longplay.toml"
        for _ in range(20):
            name, lines, keys = _table(draw)
            key, value, variables = draw.choice(keys), _value(draw), {}
            if draw.random() < 0.3:
                with suppress(ValueError, RecursionError):
                    value = str(tomllib.loads(f"x = {value}")["x"]) if value.startswith('"') else value
                variable = f"LONGPLAY_{name}.{key}".replace(".", "__").upper()
                variables[variable + draw.choice(["", "", "", "__", "__X"])] = value.replace("\0", "")
            else:
                lines |= {key: value} | {other: _value(draw) for other in keys if draw.random() < 0.05}
            text = f'[rewards.r]\nkind = "threshold"\n[{name}]\n' + "".join(f"{k} = {v}\n" for k, v in lines.items())
            path.write_bytes(mutated(draw, encoded(text)) if draw.random() < 0.15 else encoded(text))
            yield variables, path.read_bytes()
            with suppress(SettingsError):
                plan = Plan(load_settings(path, variables, {}))
                for agent in plan.learners:
                    plan.learn_definitions(agent)
                plan.reward_definitions()
