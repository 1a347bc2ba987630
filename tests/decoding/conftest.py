import pytest

from tests.support.services import StandInRegistry


@pytest.fixture
def registry():
    with StandInRegistry() as running:
        yield running
