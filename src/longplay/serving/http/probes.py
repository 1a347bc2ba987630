"""/livez, /readyz and /metrics, which workers and servers answer alike."""

import errno
import logging
import socket
from collections.abc import Callable, Iterable

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from longplay.config.settings import WorkerSettings
from longplay.schemas.errors import LongplayError
from longplay.serving.http.connections import Limits
from longplay.serving.http.server import HttpServer

log = logging.getLogger(__name__)

_WORKER_PORT = 9470
_WORKER_LIMITS = Limits(connections=64, held_bytes=4 * 2**20)
"""Probes need little, and RocksDB needs the descriptors."""

NotReady = Callable[[], str | None]
"""Gives the reason, if there is one."""


Standing = Callable[[], Iterable[str]]
"""Gives the kinds of the active alerts."""

USERS_UNCHECKED = "not_run"
"""It stands among the kinds of alert, though it is none."""

_WARNINGS = {
    "missing_reward": "a policy cannot learn or be evaluated, because the examples lack its reward",
    "missing_scores": "a policy chooses at random, because the candidates lack its scores",
    "missing_goal": "no policy can be judged, because the goal's metric or a guardrail is not being earned",
    "missing_propensities": "no policy can be judged or tuned, because the impressions lack propensities",
    "missing_segment": "a feature of [shadow] segments is in no recent impression",
    "missing_names": "a river policy cannot learn, because the examples lack the names of their features",
    "shard_behind": "all results wait for one shard of the join",
    "rewards_behind": "rewards are not published, because emit is down or behind",
    "short_of_replicas": "no impression closes, because an input partition has too few in-sync replicas",
    "registry_down": "no impression closes, because intake waits for the schema registry",
    "features_differ": "impressions carry other features than those that the models were trained on",
    "unread_path": "no recent record has something at a path of [intake], or passes a filter there",
    "repeated_draws": "verdicts are held back, because one draw is logged for a user many times",
    "lost_rows": "verdicts are held back, because a policy's mean weight is not 1",
    "missing_slots": "verdicts are held back, because decisions lack some of their slots",
    "stale_verdict": "verdicts are held back, because the last week contradicts them or has no evidence",
    "dominant_account": "one account has a large share of the impressions, and is unlike a person",
    USERS_UNCHECKED: "the checks for repeated draws and a dominant account have not run, because users are too few",
}
"""A restart would cure none of these, so the process stays ready, and /readyz lists them."""


def probe_routes(
    not_ready: NotReady, standing: Standing, not_served: Callable[[], Iterable[str]] = tuple
) -> list[web.RouteDef]:
    """`not_served` says why a server cannot serve each policy that it should."""

    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = not_ready()
        warnings = [f"{kind}: {_WARNINGS[kind]}\n" for kind in dict.fromkeys(standing()) if kind in _WARNINGS]
        warnings += [f"policy_not_served: {why}\n" for why in not_served()]
        return web.Response(text=f"{reason or 'ok'}\n{''.join(warnings)}", status=503 if reason else 200)

    return [web.get("/livez", livez), web.get("/readyz", readyz)]


def metrics_route(registry: CollectorRegistry) -> web.RouteDef:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return web.get("/metrics", metrics)


def bind(host: str, port: int, section: str, *, or_any_port: bool = False) -> socket.socket:
    """Opens a listening socket. `section` names the settings section of the host, for the error message."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        if or_any_port and error.errno == errno.EADDRINUSE:
            return bind(host, 0, section)
        place = f"{host}:{port}"
        raise LongplayError(f"Cannot listen on {place}: {error.strerror}. Change --port or [{section}] host.") from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve_health(
    settings: WorkerSettings, registry: CollectorRegistry, not_ready: NotReady, standing: Standing
) -> None:
    """Start answering for a worker. A second one on a machine takes any free port, unless one was asked for."""
    port = _WORKER_PORT if settings.port is None else settings.port
    listener = bind(settings.host, port, "worker", or_any_port=settings.port is None)
    await HttpServer([*probe_routes(not_ready, standing), metrics_route(registry)], listener, _WORKER_LIMITS).start()
    log.info("Health and metrics are at %s.", address(listener))
