"""`longplay serve`, and the dashboard alone for `longplay demo`."""

import asyncio
import json
import logging
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import cache, partial

from aiohttp import web

from longplay.config.plan import Plan
from longplay.config.settings import ServeSettings
from longplay.dashboard.state import Dashboard
from longplay.monitor.logs import start_logging
from longplay.schemas.descriptions import openapi
from longplay.serving.dashboard_routes import dashboard_routes
from longplay.serving.decision_route import DecisionRoute
from longplay.serving.decision_service import START_WITHIN_S, DecisionService
from longplay.serving.http.access import guarded, listen
from longplay.serving.http.connections import Limits
from longplay.serving.http.probes import address, metrics_route, probe_routes
from longplay.serving.http.server import HttpServer
from longplay.serving.live_dashboard import LiveDashboard
from longplay.serving.moments_route import moments_route

log = logging.getLogger(__name__)


def run_server(plan: Plan) -> int:
    """Serves until SIGTERM or SIGINT. Returns how many impressions were never logged."""
    settings = plan.settings.serve
    listener = listen(settings)
    start_logging(plan.settings.worker.log_format)
    _allow_more_descriptors()
    # While another thread works on a large request, a small one waits this long after each of its system calls.
    sys.setswitchinterval(0.001)
    decisions = DecisionService(plan)
    route = DecisionRoute(decisions)

    async def description(_: web.Request) -> web.Response:
        return web.json_response(text=_openapi_json())

    routes = [
        web.post("/v1/page", route.page),
        web.post("/v1/decide", route.decide),
        web.get("/v1/moments", partial(moments_route, decisions.moments)),
        metrics_route(route.registry),
        web.get("/openapi.json", description),
    ]
    if settings.dashboard:
        live = LiveDashboard(plan, decisions, route.not_ready)
        routes += dashboard_routes(live.dashboard, live.status)
    probes = probe_routes(route.not_ready, decisions.active_alerts, lambda: decisions.serving.problems.values())
    decisions.wait_for_start()
    decisions.moments.follow(0 if decisions.kafka_thread.problems else START_WITHIN_S)
    asyncio.run(_serve([*(guarded(each, settings.token) for each in routes), *probes], listener, until_signal=True))
    route.close()
    decisions.close()
    return decisions.unlogged


def start_dashboard(dashboard: Dashboard, settings: ServeSettings) -> str:
    """Serves a dashboard from a thread, and returns its address. It takes any port if its own is in use."""
    listener = listen(settings, or_any_port=True)
    routes = [guarded(route, settings.token) for route in dashboard_routes(dashboard)]
    threading.Thread(target=asyncio.run, args=[_serve(routes, listener, until_signal=False)], daemon=True).start()
    return f"{address(listener)}/"


async def _serve(routes: list[web.RouteDef], listener: socket.socket, until_signal: bool) -> None:
    server = HttpServer(routes, listener, Limits())
    stop = asyncio.Event()
    if until_signal:
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.start()
    log.info("Listening at %s/.", address(listener))
    await stop.wait()
    await server.stop()


def _allow_more_descriptors() -> None:
    """Raises the soft limit on open files, which is often 1,024 for the sake of programs that call `select`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * Limits().connections
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < wanted else wanted, hard))


@cache
def _openapi_json() -> str:
    return json.dumps(openapi())
