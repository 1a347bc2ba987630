"""The definition of a policy, which is read and checked from one `[policies.NAME]` table."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from longplay.bandit.exploration import EXPLORATIONS, Exploration, Rule
from longplay.bandit.models import DEFAULT_MODEL, FeatureForm, build_estimator, is_bandit, is_built_in
from longplay.bandit.policy import PolicyDefinition
from longplay.bandit.reward_model import LearnFrom
from longplay.bandit.snapshot import Blend
from longplay.config.tables import must_be_positive, read_choice, read_table, read_value, typed
from longplay.schemas.errors import SettingsError
from longplay.schemas.setting_types import SettingsTable, Share
from longplay.schemas.times import Duration

AUTO = "auto"
_Weight = Annotated[float, Meta(ge=0, le=1e12)]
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
    blend: Any = None
    among: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    features: FeatureForm | None = None
    history: bool = True
    base_score: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        must_be_positive(snapshot_every=self.snapshot_every)


def read_policy(table: SettingsTable, place: str) -> tuple[PolicyKeys, PolicyDefinition]:
    """Returns the table's keys, and the policy that they define.

    The blend of a tuned policy depends on the goal, and is left empty.
    """
    explore: Exploration = read_choice(
        {"explore": "epsilon_greedy"} | table, "explore", EXPLORATIONS, place, also=PolicyKeys.__struct_fields__
    )
    keys = read_table(table, PolicyKeys, place, also=table)
    keys.params = typed(keys.params)
    keys.blend = typed(table.get("blend"))
    rule = Rule(explore=explore, floor=keys.floor, scores=keys.scores, base_score=keys.base_score)
    blend = _read_blend(keys, place)
    _check_ranking(keys, explore, place)
    if keys.scores or not explore.needs:
        return keys, PolicyDefinition(blend={}, model=None, params={}, rule=rule)
    if keys.reward is None and keys.blend is None:
        raise SettingsError(
            f'[{place}] needs a "reward" to learn, a "blend" of several, or the name of the candidates\' own "scores".'
        )

    model = _model_name(keys, explore, place)
    features = _checked_model(model, keys, f"[{place}]") if model else "hashed"
    snapshot_every = keys.snapshot_every
    if snapshot_every is None and model == "xgboost":
        snapshot_every = _REFIT_EVERY
    return keys, PolicyDefinition(
        blend=blend,
        model=model,
        params=keys.params,
        rule=rule,
        learn_from=keys.learn_from,
        snapshot_every=snapshot_every,
        tuned=keys.blend == AUTO,
        features=features,
        history=keys.history,
    )


def _as_setting(explore: Exploration) -> str:
    return f'explore = "{explore.__struct_config__.tag}"'


def _check_ranking(keys: PolicyKeys, explore: Exploration, place: str) -> None:
    """Checks that what the policy ranks by, a blend or the candidates' own scores, suits its other keys."""
    setting = _as_setting(explore)
    if keys.blend is not None and (keys.scores or "scores" not in explore.needs or "spread" in explore.needs):
        cause = "ranks by scores" if keys.scores else f"has {setting}, which does not rank by predictions alone"
        raise SettingsError(f"[{place}] {cause}, so it cannot blend models. Remove blend, or the other setting.")
    if keys.base_score and (keys.scores or "scores" not in explore.needs):
        cause = "ranks by scores" if keys.scores else f"has {setting}"
        raise SettingsError(f"[{place}] {cause}, so it has no model to add to base_score. Remove one of the two.")
    if keys.scores and explore.needs != {"scores"}:
        raise SettingsError(f'[{place}] has scores, which {setting} cannot rank by. Choose another, such as "softmax".')
    if keys.scores and (keys.reward or keys.model or keys.params or keys.features):
        raise SettingsError(f"[{place}] ranks by scores, and so learns nothing. Remove reward, model and params.")


def _model_name(keys: PolicyKeys, explore: Exploration, place: str) -> str | None:
    """Returns the name of a learning policy's model, or None if its exploration only counts by item."""
    setting = _as_setting(explore)
    if "scores" not in explore.needs:
        if keys.model or keys.params or keys.features:
            raise SettingsError(
                f"[{place}] has {setting}, which counts by item and uses no model. Remove model and params."
            )
        return None
    if "spread" in explore.needs:
        if keys.model and keys.model != "probit":
            raise SettingsError(
                f'[{place}] has {setting}, which needs model = "probit": no other knows how sure it is.'
            )
        return "probit"
    return keys.model or DEFAULT_MODEL


def _checked_model(model: str, keys: PolicyKeys, place: str) -> FeatureForm:
    """Checks that the model can work with the policy's other keys, and returns the form of features that it gets."""
    estimator = build_estimator(model, keys.params, place)
    if is_built_in(estimator):
        if keys.features == "named":
            raise SettingsError(
                f'{place} has features = "named", which is for river\'s models. Name one, or remove it.'
            )
        return "hashed"
    if is_bandit(estimator) and (keys.features == "hashed" or keys.blend is not None):
        raise SettingsError(f"{place} has a bandit, which picks one item by its id. Remove features and blend.")
    if is_bandit(estimator) and keys.base_score:
        raise SettingsError(f"{place} has a bandit, which sees nothing of an item but its id. Remove base_score.")
    from longplay.bandit.model_trial import try_model

    features: FeatureForm = keys.features or "hashed"
    if is_bandit(estimator):
        features = "named"
    try_model(model, keys.params, features, place)
    return features


def _read_blend(keys: PolicyKeys, place: str) -> Blend:
    if keys.among and keys.blend != AUTO:
        raise SettingsError(f'[{place}] has among, which lists the rewards of blend = "auto". Add that, or remove it.')
    if keys.blend is None:
        return {} if keys.reward is None else {keys.reward: 1.0}
    if keys.reward is not None:
        raise SettingsError(f"[{place}] has both reward and blend. Keep one.")
    if keys.blend == AUTO:
        return {}
    if not isinstance(keys.blend, dict):
        raise SettingsError(f'[{place}] blend must be "auto", or weights such as {{ stream_30s = 1, saved = 4 }}.')
    weights = {name: read_value(value, _Weight, f"[{place}] blend.{name}") for name, value in keys.blend.items()}
    if not any(weights.values()):
        raise SettingsError(f"[{place}] is a blend of nothing. Give at least one reward a weight above 0.")
    return {name: weight for name, weight in weights.items() if weight}
