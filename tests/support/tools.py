"""Programs that some tests need."""

import os
import shutil
import subprocess

import pytest

_HOW_TO_GET = {
    "promtool": "Install Debian's package prometheus, or take it from a release of Prometheus.",
    "chromium": "Install the package chromium.",
    "kcat": "Install the package kcat.",
    "helm": "Install Helm. On conda-forge it is kubernetes-helm.",
    "curl": "Install the package curl.",
}


def tool(name):
    """Its path. Without it the test is skipped or, under CI, fails."""
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH. {_HOW_TO_GET[name]}")


def promtool(*arguments, text=None):
    done = subprocess.run([tool("promtool"), *map(str, arguments)], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
