"""The page, as one file that needs no server and no network."""

from importlib.resources import files

from longplay.web.board import Board
from longplay.web.board_view import view_json


def report_html(board: Board) -> str:
    page = (files("longplay.web") / "static" / "page.html").read_text(encoding="utf-8")
    # With no "<" in it, nothing in the data can end the element that holds it.
    return page.replace("$view", view_json(board).decode().replace("<", "\\u003c"))
