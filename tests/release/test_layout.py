"""What keeps the tree easy to find one's way in, beyond the import order that `make lint` holds."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def nodes(folder):
    return [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for node in nodes("src") if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("folder", ["src", "harness", "tests", "benchmarks"])
def test_tests_and_benchmarks_are_imported_by_nothing_else(folder):
    found = nodes(folder)
    modules = [node.module or "" for node in found if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in found if isinstance(node, ast.Import) for name in node.names]
    assert {module.split(".")[0] for module in modules} & {"tests", "benchmarks"} <= {folder}


def test_tests_mirror_the_source():
    def folders(root, pattern):
        return {path.parent.relative_to(root).as_posix() for path in root.rglob(pattern)}

    assert folders(ROOT / "tests", "test_*.py") - folders(ROOT / "src/longplay", "*.py") == {"fuzz", "release"}
