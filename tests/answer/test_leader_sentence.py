"""The answer in words, and the leaderboard that starts with it."""

from itertools import pairwise

import pytest

from longplay.answer.leader_sentence import leader_sentence
from longplay.cli.display import show_summary
from longplay.schemas.results import ListenTime
from longplay.schemas.summary import Comparison, Estimate, Logged, Observed, Summary

A, B = (Estimate(n=900, snips=value, ess=500, lower=value - 0.05, upper=value + 0.05) for value in (0.4, 0.3))
UNRELIABLE = Estimate(n=900, snips=0.9, reason="It is odd.")
WINS = Comparison("a", "logged", "m", 900, 0.2, 0.15, 0.25, "better", reference=0.2)
LEADS = "a leads on m at 0.4, and beats the logged policy by +100% (95% sure of +75% to +125%)."


def summary(comparisons=(), **estimates):
    policies, logged = {name: {"m": each} for name, each in estimates.items()}, {"m": Logged(900, 0.2)}
    return Summary(time=None, listen_s=ListenTime(1, 1), logged=logged, policies=policies, comparisons=[*comparisons])


def b_against_a(*numbers):
    return [WINS, Comparison("b", "a", "m", 900, *numbers, reference=0.4)]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (summary(), "No policy is judged on m."),
        (summary(a=Estimate(n=0, reason="Wait.")), "No policy can be judged on m. Wait."),
        (summary(a=UNRELIABLE), "No estimate of m is reliable. It is odd."),
        (summary([WINS], a=A), LEADS),
        (summary([WINS], c=UNRELIABLE, a=A), f"{LEADS} There is no reliable estimate for c."),
        (summary([WINS], b=B, a=A), f"{LEADS} It is not compared directly with b."),
        (summary(b_against_a(-0.1, -0.2, 0.1, "undecided"), a=A, b=B), f"{LEADS} It cannot be told from b."),
        (
            summary(b_against_a(-0.1, -0.12, -0.07, "worse"), a=A, b=B),
            f"{LEADS} It beats b by +33% (95% sure of +23% to +40%).",
        ),
        (
            summary(b_against_a(-0.1, -0.2, 0.1, "undecided"), a=A, b=B, c=B),
            f"{LEADS} It cannot be told from b. It is not compared directly with c.",
        ),
        (
            summary(b_against_a(0.1, 0.07, 0.12, "better"), a=A, b=B),
            f"{LEADS} On the impressions that they share it loses to b.",
        ),
        (
            summary([Comparison("a", "logged", "m", 900, -0.1, -0.2, -0.05, "worse", 0.2)], a=A),
            "a leads on m at 0.4, but is worse than the logged policy: −50% (95% sure of −100% to −25%).",
        ),
    ],
)
def test_the_answer_says_who_leads_by_how_much_and_how_surely(given, words):
    assert leader_sentence(given, "m") == words


def shown(given, capsys, monkeypatch, columns=80):
    monkeypatch.setenv("COLUMNS", str(columns))
    show_summary(given, json=False)
    lines = capsys.readouterr().out.splitlines()
    return [" ".join(line.split()) for line in lines], max(map(len, lines))


def test_the_leaderboard_has_the_answer_then_the_verdicts_then_the_doubts_and_names_stay_text(capsys, monkeypatch):
    given = summary([WINS], c=UNRELIABLE, a=A)
    given.served = {"[red]\x1b[2J": {"m": Observed(900, 0.2, 0.1, 0.3)}}
    lines, longest = shown(given, capsys, monkeypatch)
    assert (" ".join(lines[:2]), longest <= 80) == (leader_sentence(given, "m"), True)
    wanted = [
        "a 0.400 0.350 to 0.450 +100% +75% to +125% better 500",
        "c: It is odd.",
        r"[red]\x1b[2J m 0.200 0.100 to 0.300 900",
        "Impressions 0",
    ]
    assert [line for line in lines if line in wanted] == wanted


@pytest.mark.parametrize("columns", [80, 40])
def test_a_long_name_and_a_rare_metric_cut_or_fold_no_number(capsys, monkeypatch, columns):
    name, rare = "n" * 64, Estimate(n=10**6, snips=0.00351, ess=24_411, lower=0.00302, upper=0.00407)
    given = summary(
        [Comparison(name, "logged", "m", 10**6, 0.0002, -0.00005, 0.0006, "undecided", 0.00331)], **{name: rare}
    )
    given.logged["m"].mean = 0.00331
    lines, longest = shown(given, capsys, monkeypatch, columns)
    assert (name, "0.00351 0.00302 to 0.00407 +6.0% −1.5% to +18% undecided 24k") in pairwise(lines)
    assert longest <= 80
    assert "(95% sure of −1.5% to +18%)" in " ".join(lines)
