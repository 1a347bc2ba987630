"""Kernels run whatever has become of their cache. Each start is a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import longplay

pytestmark = pytest.mark.slow
MODULE = """
from longplay.kernels.compiling import inlined, kernel

@inlined
def _at(values, place):
    return values[place]

@kernel
def at(values, place):
    return _at(values, place)

@kernel
def answer():
    return {answer}
"""
USE = "print(sums.at(b'abc', 1), sums.answer(), len(sums.at.stats.cache_hits) + len(sums.answer.stats.cache_hits))"
COMPILED, FROM_CACHE = "98 42 0", "98 42 2"


@pytest.fixture
def start(tmp_path):
    """Runs code beside a module of two kernels. Gives its output and the lines of its log."""
    (tmp_path / "sums.py").write_text(MODULE.format(answer=42))

    def run(code=USE, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
        variables = inherited | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-B", "-c", f"import sums\n{code}"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), done.stderr.splitlines()

    return run


def test_with_no_writable_folder_it_compiles_in_memory_and_says_so_once(start, tmp_path):
    # Not even root can make a folder where a file is.
    shutil.copytree(Path(longplay.__file__).parent, tmp_path / "longplay", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["cache", "home", *(source.parent / "__pycache__" for source in tmp_path.rglob("*.py"))]:
        (tmp_path / name).touch()
    code = f"import longplay\nlongplay.Decider, longplay.backtest\nassert {str(tmp_path)!r} in longplay.__file__\n{USE}"
    output, (line,) = start(code, HOME=str(tmp_path / "home"))
    assert output == COMPILED
    assert "Set NUMBA_CACHE_DIR" in line


def test_a_folder_that_goes_away_after_the_start_costs_one_line(start):
    output, log = start(f"import shutil\nshutil.rmtree('cache')\nopen('cache', 'w').close()\n{USE}")
    assert output == COMPILED
    assert sum("Set NUMBA_CACHE_DIR" in line for line in log) == 1


def test_a_full_disk_costs_one_line_and_leaves_no_stale_code_in_use(start, tmp_path):
    start()
    (tmp_path / "sums.py").write_text(MODULE.format(answer=43))
    room_for_an_index_alone = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    output, (line,) = start(f"{room_for_an_index_alone}\n{USE}")
    assert output == "98 43 0"
    assert "Set NUMBA_CACHE_DIR" in line
    assert start()[0] == "98 43 0"


def flip_a_bit_of_the_machine_code(data):
    place = max(data.find(b"\x7fELF"), 0) + 100
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.long
@pytest.mark.parametrize(
    ("files", "damage"),
    [("*.nbi", lambda data: b""), ("*.nbc", lambda data: data[:999]), ("*.nbc", flip_a_bit_of_the_machine_code)],
)
def test_a_damaged_file_is_compiled_again_and_replaced(start, tmp_path, files, damage):
    assert start() == (COMPILED, [])
    for path in tmp_path.rglob(files):
        path.write_bytes(damage(path.read_bytes()))
    output, (line,) = start()
    assert output == COMPILED
    assert "damaged" in line
    assert start() == (FROM_CACHE, [])


def test_a_file_that_another_process_gave_to_another_signature_is_not_run(start, tmp_path):
    # Two processes that compile at once both take the first free name. One's index stays, and the other's code.
    code = "import numpy\nprint(sums.at(numpy.array([5, 7]), 1), sums.at(numpy.array([0.5, 1.5]), 1))"
    assert start(code) == ("7 1.5", [])
    first, second = sorted(tmp_path.rglob("sums.at*.nbc"))
    first.write_bytes(second.read_bytes())
    assert start(code) == ("7 1.5", [])


def test_bounds_checks_reach_into_an_inlined_part(start):
    code = "import numpy\ntry: sums.at(numpy.zeros(3), 3)\nexcept IndexError: print('refused')"
    assert start(code, NUMBA_BOUNDSCHECK="1") == ("refused", [])


def test_a_kernel_is_compiled_again_when_one_that_it_calls_in_another_file_has_changed(start, tmp_path):
    (tmp_path / "outer.py").write_text(
        "from sums import answer, kernel\n@kernel\ndef twice():\n    return 2 * answer()"
    )
    code = "import outer\nprint(outer.twice(), len(outer.twice.stats.cache_hits))"
    assert (start(code)[0], start(code)[0]) == ("84 0", "84 1")
    (tmp_path / "sums.py").write_text(MODULE.format(answer=50))
    assert start(code)[0] == "100 0"


def test_a_kernel_is_compiled_again_when_a_constant_from_another_file_has_changed(start, tmp_path):
    (tmp_path / "outer.py").write_text("from limits import MOST\nfrom sums import kernel\nmost = kernel(lambda: MOST)")
    for most in 1024, 512:
        (tmp_path / "limits.py").write_text(f"MOST = {most}")
        assert start("import outer\nprint(outer.most())")[0] == str(most)


def test_a_folder_that_is_filled_and_then_read_only_is_used(start):
    start()
    # Root may write anywhere, so numba's probe is refused here.
    read_only = "import importlib, tempfile\ndef refuse(**_): raise OSError\ntempfile.TemporaryFile = refuse"
    assert start(f"{read_only}\nimportlib.reload(sums)\n{USE}") == (FROM_CACHE, [])


def test_in_a_terminal_a_command_says_once_that_it_compiles(start):
    code = f"import sys\nfrom longplay.cli.main import _main\nsys.stderr.isatty = lambda: True\n_main()\n{USE}"
    output, (line,) = start(code)
    assert (output, line.startswith("Compiling")) == (COMPILED, True)
    assert start(code) == (FROM_CACHE, [])
