import re

from msgspec import structs

from tests.support.surface import ROOT, commands, recorded, setting_tables, surface

MANUAL = "\n".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))


def test_nothing_that_was_released_has_gone_or_changed():
    assert sorted(recorded() - surface()) == []


def test_nothing_becomes_public_unseen():
    assert sorted(surface() - recorded()) == [], "If these are to be kept for good, run `make surface`."


def test_the_manual_names_every_setting_and_flag():
    keys = {field.encode_name for kind in setting_tables().values() for field in structs.fields(kind)}
    flags = set(re.findall(r"--[\w-]+", "\n".join(commands())))
    assert len(keys) > 50
    assert [
        name for name in sorted(keys | flags) if not re.search(rf"`[^`\n]*(?<![\w-]){re.escape(name)}\b", MANUAL)
    ] == []
