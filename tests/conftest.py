import gc
import os
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support", "harness")

from harness.broker import HOW_TO_GET_IT, Broker, can_run  # noqa: E402
from harness.cluster import Namespace  # noqa: E402
from longplay.bandit.hashed import HashedRegressor  # noqa: E402

_WEIGHTS = {"kafka": 400, "slow": 20, "long": 20}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay in one process, in order. Files that need a broker go first, since they take longest."""
    weights = Counter()
    for item in items:
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
        weights[item.path] += max(_WEIGHTS.get(marker.name, 1) for marker in item.iter_markers())
    items.sort(key=lambda item: (-weights[item.path], item.path))
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path_factory.getbasetemp())  # away from any longplay.toml in the checkout
    for variable in [name for name in os.environ if name.startswith("LONGPLAY_")]:
        monkeypatch.delenv(variable)


@pytest.fixture
def small_models(monkeypatch):
    """2¹⁰ weights by default, for tests that write thousands of checkpoints. No setting sizes the metrics' models."""
    build = HashedRegressor.__init__
    monkeypatch.setattr(build, "__defaults__", (10, *build.__defaults__[1:]))


@pytest.fixture(scope="session")
def shared():
    """Public data and example settings, which have licences of their own and so live beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip(f"The public data sets are not in {folder}. docs/testing.md says where they come from.")
    return folder


@pytest.fixture(scope="session")
def java():
    if not can_run():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(HOW_TO_GET_IT)


@pytest.fixture(scope="session")
def broker(java, tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("broker")) as running:
        yield running


@pytest.fixture
def namespace(broker, tmp_path):
    """Makes a namespace from settings. Its workers end with the test."""
    made = []

    def make(settings="", **variables):
        made.append(Namespace(broker.address, tmp_path / str(len(made)), settings, variables))
        return made[-1]

    yield make
    for each in made:
        each.close()
