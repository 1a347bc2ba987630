"""The board as the JSON that the page draws."""

import msgspec

from longplay.web.board import Board


def view_json(board: Board) -> bytes:
    contents = board.contents()
    return msgspec.json.encode({"note": board.note, "summary": contents.summary, "alerts": contents.alerts})
