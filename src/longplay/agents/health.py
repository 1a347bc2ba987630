"""A worker's /livez, /readyz and /metrics."""

import errno
import logging
import socket
from collections.abc import Callable

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from longplay.agents.metrics import Metrics
from longplay.schemas.errors import LongplayError
from longplay.schemas.settings import WorkerSettings

log = logging.getLogger(__name__)

DEFAULT_PORT = 9470


async def serve_health(settings: WorkerSettings, metrics: Metrics, not_ready: Callable[[], str | None]) -> None:
    """Start answering. `not_ready` gives the reason, if there is one."""

    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = not_ready()
        return web.Response(text=f"{reason or 'ok'}\n", status=503 if reason else 200)

    async def exposition(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.add_routes([web.get("/livez", livez), web.get("/readyz", readyz), web.get("/metrics", exposition)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    site = web.SockSite(runner, _listen(settings))
    await site.start()
    log.info("Health and metrics are at %s.", site.name)


def _listen(settings: WorkerSettings) -> socket.socket:
    """A second worker on one machine takes any free port, unless one was asked for."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    port = DEFAULT_PORT if settings.port is None else settings.port
    try:
        return socket.create_server((settings.host, port), family=family)
    except OSError as error:
        if settings.port is None and error.errno == errno.EADDRINUSE:
            return socket.create_server((settings.host, 0), family=family)
        raise LongplayError(
            f"Cannot listen on {settings.host}:{port}: {error.strerror}. Change --port or [worker] host."
        ) from None
