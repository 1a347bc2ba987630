"""A rollout in the terminal."""

from collections.abc import Iterator

from rich.text import Text

from longplay.answer.numbers import interval, percent
from longplay.cli.text import Row, number, paragraph, printable, table
from longplay.schemas.rollout import ArmValue, Rollout, share_text

_PER_BUCKET = {"impressions": "impressions a bucket", "listen_s": "seconds a bucket"}


def headline(rollout: Rollout) -> str:
    at = f"{share_text(rollout.share)} of users"
    state = {
        "holding": f"holds at {at}",
        "ramping": f"is at step {rollout.step + 1} of its ramp, with {at}",
        "done": "is done",
        "rolled_back": "has rolled back",
    }[rollout.state]
    return printable(f"The rollout of {rollout.policy} against {rollout.control} {state}. {rollout.message}".strip())


def rollout_tables(rollout: Rollout, width: int) -> Iterator[Text]:
    yield from paragraph(headline(rollout), width, "bold")
    if (look := rollout.look) is None:
        return
    rows: list[Row] = [("the rollout", "arm", "value", "interval", "lift", "interval")]
    per_bucket = [(_PER_BUCKET[name], each) for name, each in rollout.per_bucket.items()]
    for name, each in *rollout.metrics.items(), *per_bucket:
        lift = Text(percent(each.relative), "bold red" if name in rollout.harmed else "")
        rows += [
            (name, "new", *_value(each.treatment), lift, interval(each)),
            ("", "control", *_value(each.control), "", ""),
        ]
    yield from table(rows, width)
    counts = look.impressions
    yield from paragraph(
        f"Measured at {share_text(look.share)} of users, up to {look.time}: {counts['treatment']:,} impressions of"
        f" {rollout.policy}, and {counts['control']:,} of {rollout.control}.",
        width,
    )


def _value(arm: ArmValue) -> tuple[str, str]:
    mean, lower, upper = (
        number(x, ",.0f" if (arm.mean or 0) >= 100 else ".3g") for x in (arm.mean, arm.lower, arm.upper)
    )
    return mean, "-" if arm.lower is None else f"{lower} to {upper}"
