"""Earlier releases themselves, from the checkout's history."""

import compileall
import fcntl
import subprocess
from pathlib import Path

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


def kept_release(release):
    """As `release_source`, in a folder that stays, so that a release's modules and kernels are compiled only once."""
    folder = ROOT / "build" / "releases" / RELEASES[release]
    folder.mkdir(parents=True, exist_ok=True)
    done = folder / "done"
    with Path(__file__).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            if release_source(folder, release) is None:
                return None
            compileall.compile_dir(folder, quiet=1)
            done.touch()
    return folder / "src"
