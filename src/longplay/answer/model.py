"""This module defines the answer: the plain data that the terminal and both pages draw.

Verdicts, lifts and intervals are text here already. Text that is None is unknown, and is drawn as a dash.
"""

import re
from typing import Literal, Self

from msgspec import Struct

Tone = Literal["good", "bad", "doubt", "neutral"]
"""A tone says how to colour something. The terminal and each page have one colour for each."""


class Badge(Struct, frozen=True):
    """A badge is a verdict or a state, in a word or two."""

    text: str
    tone: Tone


class Figure(Struct):
    """A figure is a value or a lift with its interval, as in "+5.0%" and "−1.0% to +11%"."""

    text: str | None
    interval: str | None


class Bar(Struct):
    """A bar is a lift and its interval as numbers, for a plot. A bound of None is no bound."""

    lift: float | None
    lower: float | None
    upper: float | None


class Statement(Struct):
    """A statement is an answer in sentences, of which the first is the headline."""

    headline: str
    sureness: str
    """The interval in brackets that ends the first sentence, if it has one. A page shows it less boldly."""
    rest: str

    @classmethod
    def of(cls, text: str) -> Self:
        """Splits the text into its parts.

        >>> Statement.of("a leads by +5.0% (95% sure of +1.0% to +9.0%). It beats b.")
        Statement(headline='a leads by +5.0%', sureness=' (95% sure of +1.0% to +9.0%).', rest='It beats b.')
        """
        first, stop, rest = text.partition(". ")
        if stop:
            first += "."
        if sureness := re.search(r" \([^(]*% sure[^(]*\)\.$", first):
            return cls(headline=first[: sureness.start()], sureness=sureness[0], rest=rest)
        return cls(headline=first, sureness="", rest=rest)

    @property
    def text(self) -> str:
        return f"{self.headline}{self.sureness} {self.rest}".rstrip()


class GoalLift(Struct):
    """A policy's relative lift over the baseline, on one metric of the goal."""

    figure: Figure
    last_week: str | None
    bar: Bar


class BlendPoint(Struct):
    """A blend that tuning has tried, with its estimated lift on each metric of the goal."""

    blend: str
    lifts: dict[str, float]
    lift_texts: dict[str, str]


class GoalRow(Struct):
    """One policy in the goal's table, and in the plots of the trade-offs."""

    policy: str
    blend: str
    verdict: Badge
    more_needed: str | None
    """About how many more impressions would decide a `wait`, and which way."""
    served: str | None
    """The share of the requests that it gets, if it is a challenger."""
    lifts: dict[str, GoalLift]
    """The lifts by metric."""
    is_reliable: bool
    """Whether the lifts can be relied on. Only those that can are plotted."""
    tried: list[BlendPoint]
    chosen: BlendPoint | None


class Guardrail(Struct):
    metric: str
    heading: str
    """The metric with its margin, as in "saved (may fall 5%)"."""
    limit: float
    """The relative lift that the metric must stay above."""


class GoalAnswer(Struct):
    """The answer to `[goal]`."""

    statement: Statement
    leader: str | None
    """The policy that the statement is about."""
    metric: str
    guardrails: list[Guardrail]
    baseline: str
    """The baseline, as a sentence names it."""
    rows: list[GoalRow]
    """The policies that have been evaluated, best first."""
    notes: list[str]
    """What the statement leaves unsaid: a sentence or two for each policy that needs them, and then the goal's note."""

    @property
    def metrics(self) -> list[str]:
        return [self.metric, *(guardrail.metric for guardrail in self.guardrails)]


class Contrast(Struct):
    """How a policy compares with one other policy, or with the logged one."""

    lift: Figure
    verdict: Badge
    bar: Bar | None
    """The lift as a difference of values. An unreliable lift has no bar."""
    reason: str | None
    """Why a check holds back the verdict."""


class LeaderboardRow(Struct):
    policy: str
    n: int
    value: Figure
    ess: int | None
    """The effective sample size, rounded down as in the `reason`."""
    reason: str | None = None
    """Why there is no estimate, or why it is unreliable."""
    label: Badge | None = None
    """The label "unreliable", if there is a reason."""
    against: dict[str, Contrast] = {}
    """The contrasts by the other policy's name, or `LOGGED`. Not every pair of policies is compared."""
    on_goal: Badge | None = None
    """Its verdict on the goal, which no one metric overrules."""


class Leaderboard(Struct):
    """The answer on one metric."""

    statement: Statement | None
    """Which policy leads. With a goal there is none, since the goal's is the answer."""
    rows: list[LeaderboardRow]
    """The policies, best first: by the goal if there is one, or else by this metric."""
    logged: LeaderboardRow | None
    """What really happened on the same impressions."""


class SegmentRow(Struct):
    segment: str
    """The value of the feature."""
    policy: str
    metric: str
    value: str | None
    lift: Figure
    n: int


class SegmentsAnswer(Struct):
    """Each policy's lift over the baseline in each segment."""

    tables: dict[str, list[SegmentRow]]
    """The rows by feature, with a segment's policies in the goal's order. A feature that has no rows is left out."""
    reference: str
    """What the lifts are over, as a sentence names it."""
    note: str


class SlateRow(Struct):
    policy: str
    value: str | None
    ess: int
    one_slot: str | None
    """The value of one slot alone."""
    reason: str | None
    label: Badge | None
    """The label "unreliable", if there is a reason."""


class SlateTable(Struct):
    """What each policy would have earned on one metric, from all slots of a decision together."""

    rows: list[SlateRow]
    logged: str | None


class RolloutRow(Struct):
    name: str
    treatment: Figure
    control: Figure
    lift: Figure
    tone: Tone
    """The tone of the lift, which is bad if the metric is surely past its limit."""


class RolloutAnswer(Struct):
    policy: str
    control: str
    state: Badge
    statement: Statement
    rows: list[RolloutRow]
    """The comparison of the arms. It is empty until the first look."""
    measured: str | None
    """A sentence that says what the rows rest on."""


class CheckRow(Struct):
    """One thing that the verdicts assume, and whether it is so."""

    title: str
    state: Badge
    message: str | None
    holds_back: bool
    """Whether it holds back verdicts. Their reasons then repeat its message."""


class CellLift(Struct):
    """A policy's lift over the answer's reference, in one co-cluster."""

    user: int
    item: int
    lift: str
    brief_lift: str
    """The same, short enough for a square of the heat map."""
    value: str | None
    ess: int
    shade: float | None
    """The lift's place on the colour scale, from −1 to 1. It is None where the evidence is too thin to colour."""


class CellLifts(Struct):
    cells: list[CellLift]
    scale: list[str]
    """The lifts at the two ends of the colour scale. It is empty if no cell is coloured."""


class Proportions(Struct):
    """These are parts of the traffic. One is None while there is nothing for it to be a part of."""

    streamed: str | None
    judged: str | None
    in_catalogue: str | None
    """The candidates that the catalogue knew, or that came with features."""


class Answer(Struct):
    """The answer that a summary gives."""

    confidence: str
    """How sure the intervals are, as in "95%"."""
    reference: str
    """What lifts are over, unless a reader asks for another: the goal's baseline, or else `LOGGED`."""
    goal: GoalAnswer | None
    rollout: RolloutAnswer | None
    leaderboards: dict[str, Leaderboard]
    """The leaderboards by metric."""
    segments: SegmentsAnswer
    slates: dict[str, SlateTable]
    """The tables by metric. There are none until a decision has had several slots."""
    checks: list[CheckRow]
    checks_in_brief: Badge | None
    """The worst that the checks have found, to stand beside the verdicts."""
    proportions: Proportions


class TextTable(Struct):
    """A table whose cells are all text. The first cell of a row names it."""

    title: str
    headings: list[str]
    rows: list[list[str]]


class LiftPoint(Struct):
    """One model of a study, in a plot of lifts."""

    model: str
    text: str
    bar: Bar | None
    """The relative lift. A lift with no interval has no bar."""
    tone: Tone


class LiftPlot(Struct):
    title: str
    points: list[LiftPoint]


class StudyMetric(Struct):
    """All that a study has measured on one metric."""

    metric: str
    plots: list[LiftPlot]
    tables: list[TextTable]


class HeadToHeadAnswer(Struct):
    """Whether each policy would beat what a team has."""

    title: str
    messages: list[str]
    notes: list[str]
    metrics: list[StudyMetric]
    """The rankers on each metric, in the goal's order or else the best first. The messages are about the first."""


class StudyAnswer(Struct):
    """The answer that a study gives."""

    goal: GoalAnswer | None
    segments: SegmentsAnswer
    head_to_head: HeadToHeadAnswer | None
    verdicts: list[str]
    """For each metric, the sentence that names its winner."""
    caution: str | None
    """How to read the winners, if there are any."""
    introduction: str
    deciding: list[TextTable]
    """Every metric side by side, in the measure that names its winner."""
    metrics: list[StudyMetric]
    evidence: TextTable | None
    importance: dict[str, dict[str, float]]
    """By a model's key, the share of each type of feature in what it learned."""
    groupings: TextTable
    about_settings: str | None
    """The sentence that goes before the settings that the study suggests."""
