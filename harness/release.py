"""Earlier releases themselves, from the checkout's history."""

import subprocess

from harness.cluster import ROOT

RELEASES = {"0.1": "0c388e3", "0.2": "a818be4"}
NO_HISTORY = "This checkout lacks the commits of earlier releases. Run git fetch --unshallow."


def release_source(folder, release="0.1"):
    """The folder to put on PYTHONPATH, or None if the checkout has no history."""
    archive = subprocess.run(["git", "archive", RELEASES[release], "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
