"""The live page, and the data with which it refreshes itself."""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache

from aiohttp import web
from plotly.offline import get_plotlyjs

from longplay.web.board import Board
from longplay.web.board_view import Present, view_json
from longplay.web.report import PLOTLY_PATH, live_html


def routes(board: Board, present: Callable[[], Present | None] = lambda: None) -> list[web.RouteDef]:
    """They take "/" and all under "/dashboard/". Give `present` where events happen in real time."""

    @lru_cache(maxsize=1)
    def view_in(second: int) -> asyncio.Task[bytes]:
        """However many people watch, the view is made once a second, and off the thread that decides."""
        return asyncio.create_task(asyncio.to_thread(view_json, board, present()))

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=live_html(), content_type="text/html", headers={"Cache-Control": "no-cache"})

    async def view(_: web.Request) -> web.Response:
        body = await asyncio.shield(view_in(int(time.monotonic())))
        return web.Response(body=body, content_type="application/json", headers={"Cache-Control": "no-store"})

    async def plotly(_: web.Request) -> web.Response:
        text = await asyncio.to_thread(get_plotlyjs)
        return web.Response(text=text, content_type="text/javascript", headers={"Cache-Control": "max-age=31536000"})

    return [web.get("/", page), web.get("/dashboard/view.json", view), web.get(f"/{PLOTLY_PATH}", plotly)]
