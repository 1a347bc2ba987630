"""What keeps the tree easy to find one's way in, beyond the import order that `make lint` holds."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def nodes(folder):
    return [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


@pytest.mark.slow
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


def is_compressed(node):
    """Whether it is several assignments in one, or a loop that stands for an `if`."""
    if isinstance(node, ast.Assign):
        is_packed = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple | ast.GeneratorExp)
        return is_packed or len(node.targets) > 1
    if isinstance(node, ast.For | ast.comprehension):
        return isinstance(node.iter, ast.IfExp) or ast.unparse(node.iter).endswith(("[:1]", "[-1:]"))
    return False


@pytest.mark.slow
def test_the_source_has_one_assignment_a_line_and_no_loop_in_place_of_an_if():
    bad = "a, b = 1, 2", "a = b = 0", "for a in b[:1]: pass", "for a in b if c else (): pass"
    assert all(is_compressed(ast.parse(line).body[0]) for line in bad)
    assert [ast.unparse(node) for node in nodes("src") if is_compressed(node)] == []


def test_the_path_of_one_impression_is_at_most_25_files():
    page = (ROOT / "docs/architecture.md").read_text()
    path = re.search(r"## The path of one impression(.*?)\n## ", page, re.S)[1]
    assert 15 < len(set(re.findall(r"`([\w/]+\.py)`", path))) <= 25


def test_the_files_that_the_manual_names_exist():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", manual))
    assert len(named) > 50
    assert {name for name in named if not ((ROOT / name).exists() or (ROOT / "src/longplay" / name).exists())} == set()


def test_tests_mirror_the_source():
    def folders(root, pattern):
        return {path.parent.relative_to(root).as_posix() for path in root.rglob(pattern)}

    assert folders(ROOT / "tests", "test_*.py") - folders(ROOT / "src/longplay", "*.py") == {"fuzz", "release"}
