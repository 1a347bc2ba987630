"""The manual's own examples. Each page's `sh` and `python` blocks run in order, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from longplay.cli.main import app
from longplay.config.loading import load_settings
from longplay.config.plan import Plan

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(*languages, long=()):
    pages = [page for page in PAGES if blocks(page, *languages)]
    cases = [pytest.param(page, id=page.name, marks=[pytest.mark.long] * (page.name in long)) for page in pages]
    return pytest.mark.parametrize("page", cases)


@pytest.mark.slow
@pages_with("sh", "python", long=["tutorial.md", "going-live.md"])
def test_the_commands_and_the_code_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    found, path = blocks(page, "sh", "python"), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    programs = {language: "\n".join(text for each, text in found if each == language) for language in ("sh", "python")}
    for command in ["sh", "-euc", programs["sh"]], [sys.executable, "-c", programs["python"]]:
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pages_with("toml")
def test_the_settings_are_valid(page, tmp_path):
    """A block may lean on the blocks before it."""
    sections = {}
    for _, text in blocks(page, "toml"):
        tomllib.loads(text)
        sections |= {part.partition("]")[0]: part for part in re.split(r"^(?=\[)", text, flags=re.M)}
        (tmp_path / "longplay.toml").write_text("\n".join(sections.values()))
        assert Plan(load_settings(tmp_path / "longplay.toml", {}, {})).rewards


@pages_with("console")
def test_commands_that_need_a_cluster_or_outside_data_have_real_flags(page):
    """tests/agents runs the same commands against a broker."""
    lines = "\n".join(text for _, text in blocks(page, "console")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ )?longplay (.*)", lines, re.M):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert {word for word in words if word[:2] == "--"} <= {flag for each in command.params for flag in each.opts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target
