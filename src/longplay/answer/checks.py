"""This module words the checks of what a verdict assumes."""

from longplay.schemas.summary import CheckName

CHECK_TITLES: dict[CheckName, str] = {
    "fresh_draws": "Each draw is fresh",
    "whole_log": "The log is whole",
    "no_account_decides": "No account decides",
    "still_true": "It is still true",
}
