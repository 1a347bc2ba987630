"""Install as a stranger does, with no lock file and outside the checkout, and use it: `make wheel`."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from harness.broker import Broker
from harness.cluster import ROOT, Namespace

SETTINGS = '[join]\nclock = "replay"\n'


def use(python, folder, broker):
    def longplay(*arguments):
        command = [python.with_name("longplay"), *arguments]
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout

    typed = "import longplay, pathlib; print(pathlib.Path(longplay.__file__).with_name('py.typed').resolve(True))"
    assert subprocess.check_output([python, "-I", "-c", typed], text=True).startswith(str(python.parents[1].resolve()))
    assert json.loads(longplay("demo", "--impressions", "5000", "--json"))["impressions"] == 5000
    longplay("simulate", "--impressions", "3000", "--out", "log.jsonl")
    expected = json.loads(longplay("backtest", "log.jsonl", "--out", "out", "--json"))
    assert "Plotly" in (folder / "out/report.html").read_text()
    with Namespace(broker.address, folder, SETTINGS, {"PYTHONPATH": ""}) as space:
        space.create().do("publish", folder / "log.jsonl")
        space.worker(python=python)
        space.wait_for_status(impressions=3000, streams=expected["streams"], patience_s=300)


def repository(folder):
    """The checkout's files as they are now, less those that git ignores."""
    subprocess.run(["git", "init", "--quiet", "--bare", folder], check=True)
    git = ["git", "--git-dir", folder, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message", "longplay"], check=True, cwd=ROOT)
    return f"git+{folder.as_uri()}"


def main():
    with tempfile.TemporaryDirectory() as scratch, Broker(folder := Path(scratch)) as broker:
        venv.create(folder / "env", with_pip=True)
        python = folder / "env/bin/python"
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
        for number, source in enumerate([next(folder.glob("*.whl")), repository(folder / "longplay.git")]):
            subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "longplay"], capture_output=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", source], check=True, cwd=folder)
            (folder / str(number)).mkdir()
            use(python, folder / str(number), broker)
            print(f"The demo, a backtest and a worker all run from {source}.")


if __name__ == "__main__":
    main()
