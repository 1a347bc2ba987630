"""This module gives each verdict and state its label and its tone."""

from longplay.answer.model import Badge
from longplay.schemas.goal import GoalVerdict
from longplay.schemas.rollout import RolloutState
from longplay.schemas.summary import CheckName, CheckState, Verdict

VERDICTS: dict[Verdict, Badge] = {
    "better": Badge("better", "good"),
    "worse": Badge("worse", "bad"),
    "undecided": Badge("undecided", "neutral"),
    "unreliable": Badge("unreliable", "doubt"),
}
GOAL_VERDICTS: dict[GoalVerdict, Badge] = {
    "ship": Badge("ship", "good"),
    "wait": Badge("wait", "doubt"),
    "reject": Badge("reject", "bad"),
}
NO_VERDICT = Badge("no verdict", "doubt")
"""This stands for a `wait` that no more traffic can end."""
ROLLOUT_STATES: dict[RolloutState, Badge] = {
    "holding": Badge("holding", "neutral"),
    "ramping": Badge("ramping", "neutral"),
    "done": Badge("done", "good"),
    "rolled_back": Badge("rolled back", "bad"),
}
HARMFUL = Badge("harmful", "bad")
"""This stands for the state of a rollout that is surely past a limit, and still has users."""
CHECK_STATES: dict[CheckState, Badge] = {
    "passed": Badge("passed", "neutral"),
    "not_run": Badge("not run", "doubt"),
    "in_doubt": Badge("in doubt", "doubt"),
    "failed": Badge("failed", "bad"),
}
CHECK_TITLES: dict[CheckName, str] = {
    "fresh_draws": "Each draw is fresh",
    "whole_log": "The log is whole",
    "no_account_decides": "No account decides",
    "still_true": "It is still true",
}
