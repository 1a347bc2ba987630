"""The live page, and the data with which it refreshes itself."""

import asyncio

from aiohttp import web

from longplay.web.board import Board
from longplay.web.report import report_html


def routes(board: Board) -> list[web.RouteDef]:
    """They take "/" and all under "/dashboard/"."""

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=await asyncio.to_thread(report_html, board), content_type="text/html")

    return [web.get("/", page)]
