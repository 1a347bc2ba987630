"""Every setting, with its default. docs/settings.md says what each means."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from longplay.config.intake_settings import IntakeSettings
from longplay.config.log_settings import LogSettings
from longplay.config.rollout_settings import RolloutSettings
from longplay.config.tables import Secret, must_be_positive, must_be_url
from longplay.schemas.mixture import LOWEST_SHARE, MAX_CHALLENGERS, MOST_FOR_CHALLENGERS
from longplay.schemas.setting_types import Positive, SettingsTable
from longplay.schemas.store_settings import CatalogueSettings, HistorySettings
from longplay.schemas.times import Duration
from longplay.shadow.verdicts.goal import GoalSettings


class JoinSettings(Struct, frozen=True):
    window: Duration = Duration("4h")
    grace: Duration = Duration("30s")
    clock: Literal["wall", "replay"] = "wall"

    def __post_init__(self) -> None:
        must_be_positive(window=self.window)


class MomentSettings(Struct, frozen=True):
    half_life: Duration = Duration("14d")
    prior_streams: Positive = 10.0

    def __post_init__(self) -> None:
        must_be_positive(half_life=self.half_life)


class LearnSettings(Struct, frozen=True):
    snapshot_every: Duration | None = None
    delay: Duration = Duration("1m")
    keep_snapshots: Annotated[int, Meta(ge=4, le=1000)] = 24

    def __post_init__(self) -> None:
        must_be_positive(snapshot_every=self.snapshot_every)


class ShadowSettings(Struct, frozen=True):
    metrics: tuple[str, ...] | None = None
    period: Duration = Duration("1h")
    alpha: Annotated[float, Meta(gt=0, le=0.5)] = 0.05
    reward_models: bool = True
    segments: tuple[Annotated[str, Meta(min_length=1, max_length=64)], ...] = ()
    min_propensity: Annotated[float, Meta(gt=0, le=1)] | None = None
    sample: Annotated[float, Meta(gt=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        must_be_positive(period=self.period)


class KafkaSettings(Struct, frozen=True, rename=lambda name: name.replace("_", ".")):
    """The `[kafka]` section, whose keys have librdkafka's names."""

    bootstrap_servers: str = "localhost:9092"
    security_protocol: str = "PLAINTEXT"
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    sasl_username: str | None = None
    sasl_password: Secret | None = None
    sasl_oauthbearer_method: Literal["oidc", "OIDC", "default"] | None = None
    """The method follows from the other keys. This one is accepted so that a client's settings can be pasted."""
    sasl_oauthbearer_token_endpoint_url: str | None = None
    sasl_oauthbearer_client_id: str | None = None
    sasl_oauthbearer_client_secret: Secret | None = None
    sasl_oauthbearer_scope: str | None = None
    sasl_oauthbearer_extensions: str | None = None
    sasl_oauthbearer_token_function: str | None = None
    sasl_oauthbearer_config: Secret | None = None
    https_ca_location: Path | None = None
    ssl_ca_location: Path | None = None
    ssl_certificate_location: Path | None = None
    ssl_key_location: Path | None = None
    ssl_key_password: Secret | None = None
    session_timeout_ms: Annotated[int, Meta(ge=1000, le=300_000)] = 10_000

    def __post_init__(self) -> None:
        # The value stays out of the message: what is wrong with it may be a password in a URL.
        if not all(re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?", server) for server in self.servers):
            raise ValueError('bootstrap.servers must be "host:port", or several with commas between them.')
        if self.protocol not in ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"):
            raise ValueError("security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL.")
        self._check_tokens()
        needs_password = self.protocol.startswith("SASL") and not self.uses_tokens
        if needs_password and not (self.sasl_username and self.sasl_password):
            raise ValueError(f"security.protocol is {self.protocol}. Add sasl.username and sasl.password.")
        if self.sasl_username and not self.protocol.startswith("SASL"):
            raise ValueError("sasl.username has no effect unless security.protocol is SASL_SSL or SASL_PLAINTEXT.")
        if (self.ssl_ca_location or self.ssl_certificate_location) and not self.protocol.endswith("SSL"):
            raise ValueError("ssl.* has no effect unless security.protocol is SSL or SASL_SSL.")
        if self.ssl_key_location and not self.ssl_certificate_location:
            raise ValueError("ssl.key.location has no effect without its certificate. Add ssl.certificate.location.")

    def _check_tokens(self) -> None:
        url = self.sasl_oauthbearer_token_endpoint_url
        function = self.sasl_oauthbearer_token_function
        client_settings = [url, self.sasl_oauthbearer_client_id, self.sasl_oauthbearer_client_secret]
        must_be_url(**{"sasl.oauthbearer.token.endpoint.url": url})
        if (any(client_settings) or function) and not self.uses_tokens:
            raise ValueError(
                'sasl.oauthbearer.* has no effect unless sasl.mechanism is "OAUTHBEARER", and security.protocol is'
                " SASL_SSL or SASL_PLAINTEXT."
            )
        has_function_alone = function and not any(client_settings)
        has_client_alone = all(client_settings) and not function
        if self.uses_tokens and not (has_function_alone or has_client_alone):
            raise ValueError(
                "OAUTHBEARER needs either sasl.oauthbearer.token.endpoint.url, client.id and client.secret, or"
                " sasl.oauthbearer.token.function."
            )
        if self.https_ca_location and not url:
            raise ValueError(
                "https.ca.location has no effect without sasl.oauthbearer.token.endpoint.url. For the brokers'"
                " authority, set ssl.ca.location."
            )
        if not all(re.fullmatch(r"[A-Za-z]+=[ -~]+", "=".join(pair)) for pair in self.oauth_extensions.items()):
            raise ValueError('sasl.oauthbearer.extensions must be pairs, as in "logicalCluster=a,identityPoolId=b".')

    @property
    def uses_tokens(self) -> bool:
        return self.protocol.startswith("SASL") and self.sasl_mechanism == "OAUTHBEARER"

    @property
    def oauth_extensions(self) -> dict[str, str]:
        extensions = {}
        for pair in (self.sasl_oauthbearer_extensions or "").split(","):
            if pair.strip():
                name, _, value = pair.strip().partition("=")
                extensions[name] = value
        return extensions

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.bootstrap_servers.split(",")]

    @property
    def protocol(self) -> str:
        return self.security_protocol.upper()


PUBLIC_TOPICS = (
    "impressions",
    "stream_ends",
    "items",
    "users",
    "rewards",
    "monitor",
    "alerts",
    "dead_letters",
    "moments",
)


class TopicSettings(Struct, frozen=True):
    namespace: str = "longplay"
    partitions: Annotated[int, Meta(ge=1, le=10_000)] = 4
    shards: Annotated[int, Meta(ge=1, le=256)] = 1
    replication: Annotated[int, Meta(ge=1, le=32)] | None = None
    retention: Duration = Duration("7d")
    impressions: str | None = None
    stream_ends: str | None = None
    items: str | None = None
    users: str | None = None
    rewards: str | None = None
    monitor: str | None = None
    alerts: str | None = None
    dead_letters: str | None = None
    moments: str | None = None

    def __post_init__(self) -> None:
        for key in ("namespace", *PUBLIC_TOPICS):
            name = getattr(self, key)
            longest = 100 if key == "namespace" else 249
            if name is not None and not re.fullmatch(rf"[A-Za-z0-9_][A-Za-z0-9._-]{{0,{longest - 1}}}", name):
                raise ValueError(f'{key} is "{name}". Use up to {longest} letters, digits, ".", "_" and "-".')

    def public(self, key: str) -> str:
        """Returns the name of one of `PUBLIC_TOPICS`: the one that is set, or else the namespace's own."""
        return getattr(self, key) or f"{self.namespace}.{key.replace('_', '-')}"


class WorkerSettings(Struct, frozen=True):
    state_dir: Path = Path("longplay-state")
    checkpoint_every: Duration = Duration("10s")
    signing_key: Secret | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    log_format: Literal["plain", "json"] = "plain"

    def __post_init__(self) -> None:
        if self.signing_key is not None and len(self.signing_key) < 16:
            raise ValueError("signing_key is too short. Use 16 random characters or more.")


class ServeSettings(Struct, frozen=True):
    live: str | None = None
    challengers: Annotated[dict[str, float], Meta(max_length=MAX_CHALLENGERS)] = {}
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8470
    token: Secret | None = None
    dashboard: bool = True
    buffer_mb: Annotated[float, Meta(gt=0, le=100_000)] = 256.0

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]{16,}", self.token):
            raise ValueError("token is too short, or not plain. Use 16 random ASCII characters or more, with no space.")
        for name, share in self.challengers.items():
            if not share >= LOWEST_SHARE:
                raise ValueError(
                    f"challengers has {name} = {share:g}. Give its share of the requests, from {LOWEST_SHARE:g} up,"
                    " such as 0.05 for 5%."
                )
        total = math.fsum(self.challengers.values())
        if total > MOST_FOR_CHALLENGERS:
            raise ValueError(
                f"challengers has shares of {total:g} in all, and the limit is {MOST_FOR_CHALLENGERS:g}. Write 5% as"
                " 0.05. To give a policy more, promote it."
            )


class Settings(Struct, frozen=True):
    """The settings, with a field for each section.

    Groupings, rewards and policies stay plain tables here: `config.plan` builds them from their own classes.
    """

    log: LogSettings = LogSettings()
    intake: IntakeSettings = IntakeSettings()
    join: JoinSettings = JoinSettings()
    moments: MomentSettings = MomentSettings()
    catalogue: CatalogueSettings = CatalogueSettings()
    history: HistorySettings = HistorySettings()
    learn: LearnSettings = LearnSettings()
    shadow: ShadowSettings = ShadowSettings()
    goal: GoalSettings | None = None
    rollout: RolloutSettings = RolloutSettings()
    kafka: KafkaSettings = KafkaSettings()
    topics: TopicSettings = TopicSettings()
    worker: WorkerSettings = WorkerSettings()
    serve: ServeSettings = ServeSettings()
    groupings: dict[str, SettingsTable] = field(default_factory=dict)
    rewards: dict[str, SettingsTable] = field(default_factory=dict)
    policies: dict[str, SettingsTable] = field(default_factory=dict)

    @property
    def has_default_definitions(self) -> bool:
        """Whether no grouping, reward or policy was declared, so that `DEFAULT_DEFINITIONS` stand in for them.

        The test is by identity, since settings that spell out the same tables have declared them.
        """
        return all(getattr(self, section) is tables for section, tables in DEFAULT_DEFINITIONS.items())


DEFAULT_DEFINITIONS: dict[str, dict[str, SettingsTable]] = {
    "groupings": {"taste": {"method": "itcc"}},
    "rewards": {
        "stream_30s": {"kind": "threshold"},
        "above_mean": {"kind": "mean"},
        "engaged": {"kind": "mean", "grouping": "taste"},
    },
    "policies": {
        "baseline": {"reward": "stream_30s"},
        "above_mean": {"reward": "above_mean"},
        "engaged": {"reward": "engaged"},
    },
}
