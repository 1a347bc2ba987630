from contextlib import ExitStack

import pytest

from tests.support.browser import chromium, opened


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    with ExitStack() as stack:
        yield lambda address, **options: stack.enter_context(opened(browser, address, **options))
