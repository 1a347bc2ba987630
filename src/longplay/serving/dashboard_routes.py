"""The live page, and the data with which it refreshes itself."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

from aiohttp import web
from plotly.offline import get_plotlyjs

from longplay.dashboard.present import ServerStatus
from longplay.dashboard.report import PLOTLY_PATH, live_html
from longplay.dashboard.state import Dashboard
from longplay.dashboard.view import view_json
from longplay.serving.http.server import streamed

_PIECE_BYTES = 64 * 1024


def dashboard_routes(
    dashboard: Dashboard, present: Callable[[], ServerStatus | None] = lambda: None
) -> list[web.RouteDef]:
    """Returns the routes of "/" and all under "/dashboard/". Give `present` where events happen in real time."""

    @lru_cache(maxsize=1)
    def view_in(second: int) -> asyncio.Task[bytes]:
        """Makes the view once a second, however many people watch, and off the thread that decides."""
        return asyncio.create_task(asyncio.to_thread(view_json, dashboard, present()))

    @cache
    def plotly_js() -> asyncio.Task[bytes]:
        return asyncio.create_task(asyncio.to_thread(lambda: get_plotlyjs().encode()))

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=live_html(), content_type="text/html", headers={"Cache-Control": "no-cache"})

    async def view(request: web.Request) -> web.Response:
        body = await asyncio.shield(view_in(int(time.monotonic())))
        headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        return streamed(request, _pieces(body), len(body), headers, kept_bytes=len(body))

    async def plotly(request: web.Request) -> web.Response:
        body = await asyncio.shield(plotly_js())
        headers = {"Content-Type": "text/javascript; charset=utf-8", "Cache-Control": "max-age=31536000"}
        return streamed(request, _pieces(body), len(body), headers, kept_bytes=0)

    return [web.get("/", page), web.get("/dashboard/view.json", view), web.get(f"/{PLOTLY_PATH}", plotly)]


def _pieces(body: bytes) -> Iterator[bytes]:
    return (body[start : start + _PIECE_BYTES] for start in range(0, len(body), _PIECE_BYTES))
