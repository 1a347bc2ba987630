"""One `[policies.NAME]` table, checked."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from longplay.bandit.exploration import EXPLORATIONS, Exploration, Rule
from longplay.bandit.models import DEFAULT_MODEL, build_model
from longplay.bandit.policy import LearnFrom, PolicyDefinition
from longplay.config.settings import must_be_positive
from longplay.config.tables import read_choice, read_table, typed
from longplay.schemas.errors import SettingsError
from longplay.schemas.setting_types import SettingsTable, Share
from longplay.schemas.times import Duration

_REFIT_EVERY = Duration("1d")


class PolicyKeys(Struct):
    """The keys of a policy's table, other than those of its exploration."""

    reward: str | None = None
    model: str | None = None
    params: dict[str, Any] = {}
    floor: Share = 0.0
    scores: Annotated[str, Meta(min_length=1)] | None = None
    learn_from: LearnFrom = "impressions"
    snapshot_every: Duration | None = None
    group: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")] | None = None

    def __post_init__(self) -> None:
        must_be_positive(snapshot_every=self.snapshot_every)


def read_policy(table: SettingsTable, place: str) -> tuple[PolicyKeys, PolicyDefinition]:
    own = PolicyKeys.__struct_fields__
    explore: Exploration = read_choice({"explore": "epsilon_greedy"} | table, "explore", EXPLORATIONS, place, own)
    keys = read_table(table, PolicyKeys, place, also=table)
    keys.params = typed(keys.params)
    way, rule = f'explore = "{explore.__struct_config__.tag}"', Rule(explore, keys.floor, keys.scores)
    if keys.scores and explore.needs != {"scores"}:
        raise SettingsError(f'[{place}] has scores, which {way} cannot rank by. Choose another, such as "softmax".')
    if keys.scores and (keys.reward or keys.model or keys.params):
        raise SettingsError(f"[{place}] ranks by scores, and so learns nothing. Remove reward, model and params.")
    if keys.scores or not explore.needs:
        return keys, PolicyDefinition(None, None, {}, rule)
    if keys.reward is None:
        raise SettingsError(f'[{place}] needs a "reward" to learn, or the name of the candidates\' own "scores".')

    model = None
    if "scores" in explore.needs:
        model = keys.model or ("probit" if "spread" in explore.needs else DEFAULT_MODEL)
        if "spread" in explore.needs and model != "probit":
            raise SettingsError(f'[{place}] has {way}, which needs model = "probit": no other knows how sure it is.')
        build_model(model, keys.params, b"", f"[{place}]")
    elif keys.model or keys.params:
        raise SettingsError(f"[{place}] has {way}, which counts by item and uses no model. Remove model and params.")
    every = keys.snapshot_every or (_REFIT_EVERY if model == "xgboost" else None)
    return keys, PolicyDefinition(keys.reward, model, keys.params, rule, keys.learn_from, every)
