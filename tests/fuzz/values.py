"""Odd values, JSON text that holds them, and mutations of bytes."""

# ruff: noqa: SIM905

import json
from copy import deepcopy


class Literal(str):
    """JSON text that is written as it stands."""


NUMBERS = [
    *"0 -0 -0.0 1 -1 0.5 1.0 7 50 51 1000000 1000001 1e-100 9e-101 5e-324 1e-999 0e999 1E+2 1e15 1e16".split(),
    *"3e38 3.5e38 6.1e38 -1e39 1e154 1e308 -1.7976931348623157e308 1e309 -1e999 NaN Infinity -Infinity".split(),
    *(str(sign * 2**bits + off) for bits in (31, 32, 53, 63, 64) for sign in (1, -1) for off in (-1, 0)),
    *(sign + "9" * size for size in (39, 101, 308, 309, 1024, 1025, 4300, 4301, 20_000) for sign in ("", "-")),
    *("1e" + "9" * 30, "1e-" + "9" * 400, "0." + "0" * 5000 + "1", "1" * 5000 + ".5", "1" + "0" * 400 + "e-400"),
    *"999999999 1772323200 253402300799999 253402300800000 506804601599998 1772323200000.9".split(),
]
TIMES = [
    *"0000-01-01T00:00:00Z 0001-01-01T00:00:00+23:59 0001-01-01T00:00:00-23:59 1969-12-31T23:59:59.999Z".split(),
    *"1970-01-01T00:00:00Z 9999-12-31T23:59:59-23:59 9999-12-31T23:59:59.9999999Z 9999-12-31T23:59:59+23:59".split(),
    *"2026-03-01T00:00:00 2026-02-30T00:00:00Z 2026-03-01T23:59:60Z 2026-03-01T24:00:00Z 2026-03-01".split(),
    *"2026-03-01T00:00:00+24:00 2026-03-01t00:00:00z 2026-03-01T00:00:00+0100 +12026-03-01T00:00:00Z".split(),
    "2026-03-01 00:00:00." + "9" * 40,
]
SHORT_TEXTS = [
    *("", " ", "a", "b", "7", "true", "null", "id", "features", "scores", "x y", "}", "],[", ":", ",", "{0}", "%s"),
    *('"', "\\", '\\"', "\\u0022", "\0", "\0position", "\0place", "\n", "\r", "\x1f", "\x7f", "\xa0", "\u2028"),
    *("\ufeff", "é", "İ", "ß", "²", "٣", "日本", "🎵", "^.*$", "*", "</script>", "`$.id`", "out of range"),
]
TEXTS = [*SHORT_TEXTS, "\ud800", "\udfff", "a\udc80", "x" * 1000, "x" * 1024, "x" * 1025, "🎵" * 1024, "\x01" * 1024]
_ESCAPED = [r'"\/"', r'"\u0061"', r'"i\u0064"', r'"\uD83C\uDFB5"', r'"\ud83c\u0041"', r'"\\\""', r'"\u005C"', r'"\b\f"']
_PIECES = [
    *(bytes([byte]) for byte in b"\"'\\{}[](),:;|=.-+#%*_ \t\r\n\0\x7f\x80\xc3\xff0159eEnT"),
    *(b"", b"null", b'""', b"[]", b"{}", b"\\u", b"\\ud800", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"e999", b"9" * 20),
    *(b"9" * 4301, b"\0\0\0\0\1", "٣".encode(), "²".encode(), b"\xc2\xa0"),
]


def number(draw):
    if draw.random() < 0.7:
        return Literal(draw.choice(NUMBERS))
    whole, part = (str(draw.getrandbits(draw.choice([1, 8, 30, 70, 200]))) for _ in range(2))
    power = f"{draw.choice('eE')}{draw.choice(['', '+', '-'])}{draw.randrange(draw.choice([5, 60, 420]))}"
    return Literal(draw.choice(["", "-"]) + whole + draw.choice(["", "." + part]) + draw.choice(["", power]))


def text(draw):
    return Literal(draw.choice(_ESCAPED)) if draw.random() < 0.1 else draw.choice(TEXTS)


def nested(draw):
    depth = draw.choice([2, 49, 50, 51, 52, 96, 97, 98, 99, 100, 101, 400, draw.randrange(900, 1000), 5000])
    opens, closes = draw.choice([("[", "]"), ('{"a":', "}")])
    return Literal(opens * depth + "1" + closes * depth)


def odd(draw, depth=0):
    """Any JSON value, most often one at the edge of a type or a limit."""
    makers = [number, number, number, text, text, lambda _: draw.choice(TIMES), nested]
    makers.append(lambda _: draw.choice([None, True, False, [], {}]))
    if depth < 2:
        makers.append(lambda _: [odd(draw, depth + 1) for _ in range(draw.randrange(4))])
        makers.append(lambda _: {text(draw): odd(draw, depth + 1) for _ in range(draw.randrange(4))})
    return draw.choice(makers)(draw)


def changed(draw, tree):
    """A copy with one member replaced, removed, renamed, repeated or added, at any depth."""
    tree = deepcopy(tree)
    parts = [tree]
    for part in parts:
        parts += [each for each in (part.values() if isinstance(part, dict) else part) if isinstance(each, dict | list)]
    part, probability = draw.choice([tree, draw.choice(parts), draw.choice(parts)]), draw.random()
    keys = list(part) if isinstance(part, dict) else range(len(part))
    if not keys or probability < 0.15:
        part.update({text(draw): odd(draw)}) if isinstance(part, dict) else part.append(odd(draw))
        return tree
    key = draw.choice(keys)
    if probability < 0.5:
        part[key] = text(draw) if type(part[key]) is str else number(draw)
    elif probability < 0.8:
        part[key] = odd(draw)
    elif probability < 0.87:
        del part[key]
    elif isinstance(part, list):
        part.append(part[key])
    elif probability < 0.93:
        part[draw.choice([text(draw), str(key).upper(), str(key) + "s"])] = part.pop(key)
    else:
        part[Literal(json.dumps(key))] = draw.choice([part[key], odd(draw)])  # the same key twice
    return tree


def written(draw, tree, lines=True):
    """JSON in one of many styles. Half a surrogate pair may come out as bytes that are no UTF-8."""
    comma, colon = draw.choice([(",", ":"), (", ", ": "), (" ,\r\n\t" if lines else " ,\t", " : ")])
    ascii, shuffle = draw.random() < 0.5, draw.random() < 0.3

    def write(value):
        if isinstance(value, dict):
            pairs = draw.sample(list(value.items()), len(value)) if shuffle else value.items()
            return "{" + comma.join(write(key) + colon + write(each) for key, each in pairs) + "}"
        if isinstance(value, list):
            return "[" + comma.join(map(write, value)) + "]"
        return value if isinstance(value, Literal) else json.dumps(value, ensure_ascii=ascii)

    return encoded(write(tree))


def encoded(text):
    return text.encode(errors="surrogatepass")


def mutated(draw, data):
    """With a few bytes replaced, flipped, repeated or cut off."""
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 5])):
        at, probability = draw.randrange(len(data) + 1), draw.random()
        if probability < 0.65:
            data[at : at + draw.choice([0, 1, 1, 4])] = draw.choice(_PIECES)
        elif probability < 0.8 and at < len(data):
            data[at] ^= 1 << draw.randrange(8)
        elif probability < 0.95:
            start = draw.randrange(len(data) + 1)
            data[at:at] = data[start : start + draw.randrange(1, 30)] * draw.choice([1, 1, 2, 200])
        else:
            del data[at:]
    return bytes(data)


def mangled(draw, tree, lines=True):
    """JSON text of the tree: as it is, with changed members, with changed bytes, or with both."""
    for _ in range(draw.choice([0, 1, 1, 1, 2, 4])):
        tree = changed(draw, tree)
    data = written(draw, tree, lines)
    return mutated(draw, data) if draw.random() < 0.2 else data
