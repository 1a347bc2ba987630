"""Decides who may use a server: on loopback any local program, and anywhere else only one with the token."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import BasicAuth, web

from longplay.config.settings import ServeSettings
from longplay.schemas.errors import SettingsError
from longplay.serving.decision_route import refusal
from longplay.serving.http.probes import bind


def listen(settings: ServeSettings, *, or_any_port: bool = False) -> socket.socket:
    """Opens the server's socket. An address that other machines can reach needs a token."""
    if not (settings.token or _is_loopback(settings.host)):
        raise SettingsError(
            f'[serve] host is "{settings.host}", which other machines can reach. Set [serve] token, or'
            " LONGPLAY_SERVE__TOKEN, to 16 random characters or more."
        )
    return bind(settings.host, settings.port, "serve", or_any_port=or_any_port)


def guarded(route: web.RouteDef, token: str | None) -> web.RouteDef:
    """Wraps a route so that it answers only the requests that are allowed."""

    async def handle(request: web.Request) -> web.StreamResponse:
        refused = _refusal(request, token)
        return await route.handler(request) if refused is None else refused

    return web.RouteDef(route.method, route.path, handle, route.kwargs)


def _refusal(request: web.Request, token: str | None) -> web.Response | None:
    """Returns the response to a request that is not allowed, or None if it is."""
    headers = request.headers
    # A page in a browser can reach loopback too: by a request across sites, or by a name of its own that points here.
    if "Origin" in headers and headers["Origin"].partition("://")[2] != headers.get("Host"):
        return refusal(403, "Requests from other sites' pages are refused. Ask from your own server.")
    if token is None:
        local = _names_loopback(headers.get("Host", "localhost"))
        return None if local else refusal(403, "Ask for localhost, or set [serve] token to allow other names.")
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":  # what a browser asks its user for
        with suppress(ValueError):
            given = BasicAuth.decode(headers["Authorization"]).password
    if hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        return None
    refused = refusal(401, 'Send the header "Authorization: Bearer TOKEN". In a browser, the token is the password.')
    # On a Basic challenge a browser holds a script's request for a prompt, and the dashboard would see no answer.
    is_outdated = bool(given) and "X-Requested-With" in headers
    refused.headers["WWW-Authenticate"] = f'{"Bearer" if is_outdated else "Basic"} realm="longplay"'
    return refused


@lru_cache(maxsize=16)
def _names_loopback(host_and_port: str) -> bool:
    with suppress(ValueError):
        return _is_loopback(urlsplit(f"//{host_and_port}").hostname or "")
    return False


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
