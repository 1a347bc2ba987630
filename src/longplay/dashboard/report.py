"""This module builds the page: as a report in one file, or as the live page that asks a server for its data."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from plotly.offline import get_plotlyjs, get_plotlyjs_version

from longplay.dashboard.state import Dashboard
from longplay.dashboard.view import Backtest, view_json

PLOTLY_PATH = f"dashboard/plotly-{get_plotlyjs_version()}.js"
_SCRIPTS = [
    "elements",
    "answer",
    "terms",
    "leaderboard",
    "charts",
    "goal",
    "rollout",
    "reliance",
    "clusters",
    "notices",
    "health",
    "page",
]


def report_html(dashboard: Dashboard, backtest: Backtest | None = None) -> str:
    plotly = get_plotlyjs()
    # With no "<" in it, nothing in the data can end the element that holds it.
    view = view_json(dashboard, backtest=backtest).decode().replace("<", "\\u003c")
    head = f'<script id="view" type="application/json">{view}</script>\n<script>{plotly}</script>'
    return _page(head, f"script-src {_source(plotly)}")


@cache
def live_html() -> str:
    return _page(f'<script src="{PLOTLY_PATH}"></script>', "connect-src 'self'; script-src 'self'")


def _page(libraries: str, allowed: str) -> str:
    """Builds the page. Its content security policy allows these scripts alone, and nothing from elsewhere."""
    script = "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; {allowed} {_source(script)}"
    page = Template(_static("page.html"))
    return page.substitute(policy=policy, style=_static("page.css"), libraries=libraries, script=script)


def _static(name: str) -> str:
    return (files("longplay.dashboard") / "static" / name).read_text(encoding="utf-8")


def _source(script: str) -> str:
    """Returns the source by which a content security policy allows this one script."""
    return f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'"
