"""Impressions with awkward texts and numbers, written in many ways."""

import json
import math

NOW_MS = 1_772_323_200_000
TEXTS = ["", "a", "true", "7", "x y", "}", "],[", ":", "é", "日本", "🎵", "é" + "🎵" * 40, "null"]
ESCAPED = ['"', "\\", '\\"', "a\nb", "\0", "\x1f"]
NUMBERS = [0, 1, -1, 7, 0.5, -0.125, 1e-7, 1.5e22, 2**70, 1e39, -1.7e308, 5e-324, 0.1 + 0.2, math.nan, math.inf]


def drawn(draw, texts):
    def features():
        makers = (
            lambda: draw.choice(texts),
            lambda: draw.choice(NUMBERS[: draw.choice([9, 9, 9, None])]),
            lambda: draw.gauss() * 10 ** draw.randrange(-12, 12),
            lambda: draw.choices(texts, k=draw.randrange(4)),
            lambda: draw.choice([True, False, None]),
        )
        return {name: draw.choice(makers)() for name in draw.sample(texts, draw.randrange(5))}

    ids = draw.sample([*texts[1:], 0, 12, -3, 10**25], draw.randrange(1, 5))
    others = [{}] * 5 + [{"title": {"deep": [draw.choice(texts), -1e300, {}]}}, {"n": 1e22}, {"scores": {"s": 1}}]
    candidates = [
        {"id": id, "features": draw.choice([features(), features(), None])} | draw.choice(others) for id in ids
    ]
    event = {"id": 1, "time": NOW_MS, "user": 1, "item": draw.choice(ids)}
    return event | {"context": draw.choice([features(), features(), None]), "candidates": candidates}


def written(draw, event):
    spacing = draw.choice([{}, {"separators": (",", ":")}, {"indent": "\t"}, {"separators": (" ,\r\n", " : ")}])
    return json.dumps(event, sort_keys=draw.random() < 0.5, ensure_ascii=draw.random() < 0.4, **spacing).encode()
