"""This module gives each verdict and state its label and its tone."""

from longplay.answer.model import Label
from longplay.schemas.goal import GoalVerdict
from longplay.schemas.rollout import RolloutState
from longplay.schemas.summary import CheckName, CheckState, Verdict

VERDICTS: dict[Verdict, Label] = {
    "better": Label("better", "good"),
    "worse": Label("worse", "bad"),
    "undecided": Label("undecided", "neutral"),
    "unreliable": Label("unreliable", "doubt"),
}
GOAL_VERDICTS: dict[GoalVerdict, Label] = {
    "ship": Label("ship", "good"),
    "wait": Label("wait", "doubt"),
    "reject": Label("reject", "bad"),
}
ROLLOUT_STATES: dict[RolloutState, Label] = {
    "holding": Label("holding", "neutral"),
    "ramping": Label("ramping", "neutral"),
    "done": Label("done", "good"),
    "rolled_back": Label("rolled back", "bad"),
}
CHECK_STATES: dict[CheckState, Label] = {
    "passed": Label("passed", "neutral"),
    "not_run": Label("not run", "doubt"),
    "in_doubt": Label("in doubt", "doubt"),
    "failed": Label("failed", "bad"),
}
CHECK_TITLES: dict[CheckName, str] = {
    "fresh_draws": "Each draw is fresh",
    "whole_log": "The log is whole",
    "no_account_decides": "No account decides",
    "still_true": "It is still true",
}
