"""The routes /livez, /readyz and /metrics, which workers and servers answer alike."""

import errno
import logging
import socket
from collections.abc import Callable, Iterable

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from longplay.config.settings import WorkerSettings
from longplay.schemas.alerts import KINDS, POLICY_NOT_SERVED
from longplay.schemas.errors import LongplayError
from longplay.serving.http.connections import Limits
from longplay.serving.http.server import HttpServer

log = logging.getLogger(__name__)

_WORKER_PORT = 9470
_WORKER_LIMITS = Limits(connections=64, held_bytes=4 * 2**20)
"""A worker's limits are low, since probes need little and RocksDB needs the descriptors."""

NotReady = Callable[[], str | None]
"""A function that returns why the process is not ready, or None if it is."""

ActiveAlerts = Callable[[], Iterable[str]]
"""A function that returns the kinds of the active alerts."""

USERS_UNCHECKED = "not_run"
"""/readyz lists this among the kinds of alert, though it is not one."""

_WARNINGS = {kind.name: kind.probe_text for kind in KINDS.values() if kind.probe_text} | {
    USERS_UNCHECKED: "the checks for repeated draws and a dominant account have not run, because users are too few"
}
"""A restart would cure none of these, so the process stays ready, and /readyz lists them."""


def probe_routes(
    not_ready: NotReady, active_alerts: ActiveAlerts, not_served: Callable[[], Iterable[str]] = tuple
) -> list[web.RouteDef]:
    """Routes /livez and /readyz. `not_served` says why a server cannot serve each policy that it should."""

    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = not_ready()
        warnings = [f"{kind}: {_WARNINGS[kind]}\n" for kind in dict.fromkeys(active_alerts()) if kind in _WARNINGS]
        warnings += [f"{POLICY_NOT_SERVED.name}: {why}\n" for why in not_served()]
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
    settings: WorkerSettings, registry: CollectorRegistry, not_ready: NotReady, active_alerts: ActiveAlerts
) -> None:
    """Starts a worker's probes. A second worker on a machine takes any free port, unless one was asked for."""
    port = _WORKER_PORT if settings.port is None else settings.port
    listener = bind(settings.host, port, "worker", or_any_port=settings.port is None)
    await HttpServer(
        [*probe_routes(not_ready, active_alerts), metrics_route(registry)], listener, _WORKER_LIMITS
    ).start()
    log.info("Health and metrics are at %s.", address(listener))
