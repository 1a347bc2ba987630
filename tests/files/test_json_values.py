import gzip
import json
import random

import pytest

from longplay.files import json_values as reader
from longplay.files.files import files_in


def drawn_lines(seed):
    draw = random.Random(seed)
    for n in range(300):
        text = b'{"n":%d,"x":"%b"}' % (n, b"x" * draw.choice([0, 30, 90, 250, 700]))
        yield draw.choice([text, text, text, b"", b" \t"]) + draw.choice([b"\n", b"\r\n"])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("name", "pack"), [("log.jsonl", bytes), ("log.jsonl.gz", gzip.compress)])
def test_blocks_hold_each_line_with_its_number_and_offset_wherever_they_end(tmp_path, monkeypatch, seed, name, pack):
    monkeypatch.setattr(reader, "_LONGEST", 200)
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 200)
    lines = [b'{"first":1}\n', *drawn_lines(seed), b'{"last":"with no line end"}']
    whole = b"\xef\xbb\xbf" + b"".join(lines)
    (tmp_path / name).write_bytes(pack(whole))
    [file] = files_in(tmp_path / name)
    found = [row for block in reader.json_blocks(file) for row in zip(*block, strict=True)]
    expected = [(number, line[:200].rstrip(b"\r\n")) for number, line in enumerate(lines, 1) if line.strip()]
    assert [(number, text) for number, _, text in found] == expected == list(reader.json_values(file))
    assert [whole[start : start + len(text)] for _, start, text in found] == [text for _, text in expected]


def test_blocks_hold_each_member_of_an_array_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 50)
    (tmp_path / "log.json").write_text("[\n" + ",\n".join(json.dumps({"n": n}) for n in range(40)) + "]")
    [file] = files_in(tmp_path / "log.json")
    blocks = list(reader.json_blocks(file))
    found = [
        (line, json.loads(text)["n"]) for each in blocks for line, text in zip(each.lines, each.texts, strict=True)
    ]
    assert (found, len(blocks) > 1) == ([(n + 2, n) for n in range(40)], True)
