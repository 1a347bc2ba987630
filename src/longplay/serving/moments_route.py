"""The route `GET /v1/moments`, which looks up the moments of a user and an item."""

from aiohttp import web
from msgspec import json

from longplay.schemas.errors import LongplayError, suggest
from longplay.serving.decision_route import refusal
from longplay.serving.moments import LiveMoments
from longplay.validation.rejected import quoted


async def moments_route(moments: LiveMoments, request: web.Request) -> web.Response:
    for name in request.query:
        if name not in ("user", "item"):
            return refusal(400, f"{quoted(name)} is not a parameter. {suggest(name[:50], ['user', 'item'])}", name)
        if len(request.query.getall(name)) > 1:
            return refusal(400, f"{name} is given twice. Ask for one at a time.", name)
    try:
        answer = moments.look_up(request.query.get("user", ""), request.query.get("item", ""))
    except LongplayError as error:
        return refusal(503, str(error))
    return web.Response(body=json.encode(answer), content_type="application/json")
