"""Release 0.1 itself, from the checkout's history."""

import subprocess

from harness.cluster import ROOT

RELEASE = "0c388e3"
NO_HISTORY = f"This checkout lacks the commit {RELEASE}. Run git fetch --unshallow."


def release_source(folder):
    """The folder to put on PYTHONPATH, or None if the checkout has no history."""
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
