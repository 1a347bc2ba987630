"""A guess at `[log]`, from the names of a table's columns and the cells of its first rows."""

import re
from collections.abc import Callable
from functools import partial

import polars as pl

from longplay.files.tables.sql_text import is_not_among
from longplay.guessing import roles
from longplay.guessing.columns import Column
from longplay.guessing.draft import Choice, Draft, Guess
from longplay.guessing.leaks import LEAKING, correlation, leaks
from longplay.guessing.lists import FirstMembers, assign_candidates, first_members, lists_holding
from longplay.guessing.names import ITEMS
from longplay.guessing.played import assign_played
from longplay.guessing.repeats import RowKeys
from longplay.guessing.roles import Fit
from longplay.guessing.times import assign_time
from longplay.schemas.events import MAX_SIGNALS

_SIGNALS = (
    "(is|was|has)?(liked?|saved?|shared?|(comment|forward|click|follow)(ed)?|skip(ped)?|completed?|finished|longview)"
)
_CONTEXT = (
    "(context|userfeature).*|(user|conn)?(country|age|gender|language|locale|region|plan)|device(type)?|platform|os"
    "|hour(ofday)?|weekday|dayofweek|tab|surface|shuffle|reasonstart"
)
"""The names of what is known before a play. A column such as `skipped` would hand every model the answer."""
_IDS = "impression(id)?", "(event|row|play|stream)?id"
_PROPENSITY = ".*propensity.*|pscore|(action|logging)?prob(ability)?"
_LAST_SLOT = 100
_MANY_ROWS = 0.05
"""The share of the rows over which a filter that drops them is to be checked."""


def guess_settings(rows: pl.DataFrame) -> Guess:
    """Gives out the roles in turn. A column that has one is not offered to the next."""
    draft = Draft(rows)
    guess = draft.guess
    item = _assign_item(draft)
    for pattern in _IDS:
        if "id" not in guess.settings:
            _assign_by_name(draft, "id", pattern, lambda column: column.distinct > 0.9 * guess.rows)
    user = draft.assign("user", roles.user_fit)
    time = assign_time(draft)
    keys = RowKeys(draft, item, user, time) if item and time else None
    assign_played(draft, time, item, user, keys)
    _add_filter(draft, item, user)
    if keys:
        keys.assign_by_names()
    if item:
        assign_candidates(draft, item)
        _tell_titles_apart(draft, item)
    signals = draft.take_all(lambda column: column.holds(_SIGNALS) and column.is_flag)
    signals.sort(key=lambda column: not column.is_named(_SIGNALS))
    if signals and draft.outcome is None:
        draft.outcome = signals[0].numbers
    _assign_by_name(draft, "position", "position|pos|slot|rank", partial(_is_slot, draft), in_part=True)
    _assign_by_name(draft, "propensity", _PROPENSITY, lambda column: column.mostly(column.numbers.is_between(0, 1)))
    context = draft.take_all(lambda column: _is_named_as_context(column) and _is_context(draft, column))
    codes = [each for each in context if not re.search("age|feature|context", each.letters) and each.is_whole]
    _set_list(draft, "signals", signals[:MAX_SIGNALS], "what the user did, which a reward may use", _SIGNALS)
    _set_list(draft, "context", context, "known before the play, so models may use it", _CONTEXT)
    _set_list(draft, "categorical", codes + draft.codes, "numbers that are codes, not magnitudes")

    guess.missing = [key for key in ("item", "time") if key not in guess.settings]
    if not (guess.played or signals):
        guess.missing.append("ms_played")
    guess.needs = [each.name for each in draft.columns if len(each.present) and each not in draft.unassigned]
    guess.unused = [each.name for each in draft.columns if each.name not in guess.needs]
    # The id and the user are written first.
    guess.settings = dict(sorted(guess.settings.items(), key=lambda pair: (pair[0] != "id", pair[0] != "user")))
    return guess


def _assign_by_name(
    draft: Draft, role: str, pattern: str, fits: Callable[[Column], bool], in_part: bool = False
) -> None:
    """Sets the setting `role` to the first column that has such a name, and that fits.

    With `in_part`, a name that only ends so will do where none is better.
    """

    def fit(column: Column) -> Fit | None:
        if column.is_named(pattern):
            return Fit(0) if fits(column) else None
        if in_part and column.ends_in(pattern) and fits(column):
            return Fit(-2 * roles.CLOSE, doubts=(roles.ONLY_IN_PART,))
        return None

    draft.assign(role, fit)


def _set_list(draft: Draft, key: str, columns: list[Column], why: str, pattern: str = ".*") -> None:
    """Sets a setting to some columns. Those whose whole name does not match the pattern are to be checked."""
    if in_part := [column.name for column in columns if not column.is_named(pattern)]:
        why += f". CHECK that this is so of {', '.join(in_part)}"
    if columns:
        draft.guess.settings[key] = Choice([column.name for column in columns], why)


def _assign_item(draft: Draft) -> Column | None:
    """Chooses the item's column. If the best names a collection, one that names the things in it is preferred.

    A list of one item stands for that item. A column whose values another list holds is likely to be the item.
    """
    firsts = [first for each in draft.unassigned if roles.item_fit(each) and (first := first_members(each))]

    def fit(column: Column) -> Fit | None:
        found = None if column.is_list else roles.item_fit(column)
        if found and lists_holding(column, draft.unassigned):
            return found._replace(points=found.points + 2 * roles.CLOSE)
        return found

    draft.unassigned += firsts
    best = draft.assign("item", fit)
    draft.unassigned = [each for each in draft.unassigned if each not in firsts]
    if isinstance(best, FirstMembers):
        draft.unassigned.remove(best.lists)
        draft.guess.columns["first_item"] = Choice(best.sql, "CHECK: the first of each list is taken for the item")
        draft.guess.settings["item"] = draft.guess.settings["item"]._replace(value="first_item")
        return best
    if best is None or not any(roles.is_inside(each, best) for each in draft.unassigned):
        return best
    item = draft.assign("item", partial(_fit_inside, best))
    draft.unassigned.append(best)
    return item


def _add_filter(draft: Draft, item: Column | None, user: Column | None) -> None:
    """Filters out the rows that have no item, or a word such as NULL for their user.

    A row with an empty user needs no filter: it becomes a dead letter.
    """
    tests = []
    reasons = []
    dropped = pl.repeat(False, draft.guess.rows, eager=True)
    for role, column in {"item": item, "user": user}.items():
        if column is None:
            continue
        gaps = f"{column.cells.null_count():,} of these rows have no {role}"
        if column.null_words:
            tests.append(is_not_among(column.sql, column.null_words))
            reasons.append(f"{gaps}. CHECK: {column.null_words[0]} is taken to say so")
        elif column is item and column.filled < 1:
            tests.append(f"{column.sql} IS NOT NULL")
            reasons.append(gaps)
        else:
            continue
        dropped |= column.cells.is_null()
    share = dropped.sum() / len(dropped)
    if share > _MANY_ROWS:
        reasons.append(f"CHECK: this leaves out {share:.0%} of the rows")
    if tests:
        draft.guess.settings["filter"] = Choice(" AND ".join(tests), ". ".join(reasons))


def _tell_titles_apart(draft: Draft, item: Column) -> None:
    """Puts the artist or the show before an item that is named by its title.

    Songs of different artists share titles, and so do the episodes of different shows.
    """
    settings = draft.guess.settings
    if "candidates" in settings or isinstance(item, FirstMembers):  # the lists name the items as they stand
        return
    makers = [each for each in draft.unassigned if each.is_named(roles.MAKERS)]
    is_shared = not item.is_named(".*(id|uri|url|isrc)") and any(
        "artist" in each.letters and not each.follows_from(item) for each in makers
    )
    if makers and (roles.is_title(item) or is_shared):
        maker = max(makers, key=lambda each: (each.filled > 0.9, "artist" in each.letters, -each.distinct))
        draft.unassigned.remove(maker)
        both = f"COALESCE(CAST({maker.sql} AS VARCHAR) || ' - ', '') || CAST({item.sql} AS VARCHAR)"
        draft.guess.columns["full_item"] = Choice(both, "two items may have one title")
        settings["item"] = settings["item"]._replace(value="full_item")
        draft.codes += [each for each in (maker, item) if each.mostly(each.numbers.is_not_null())]
    elif item.is_named(".*(name|title|label)"):
        settings["item"] = Choice(item.name, f"{settings['item'].why}. CHECK: items that share a title become one")


def _is_slot(draft: Draft, column: Column) -> bool:
    """Returns whether a column that is named like a position holds the slot on the screen, and warns if not.

    Later slots are played less, if anything. A playhead rises with the listening time.
    """
    slots = column.numbers
    is_mostly_whole = column.mostly(column.cells.str.contains(r"^\d+([.,]0)?$"))
    is_often_too_high = 100 * (slots > _LAST_SLOT).sum() > len(slots)
    if correlation(slots, draft.outcome) > LEAKING / 2 or leaks(column, draft.outcome):
        why = "it follows the outcome, as a playhead does"
    elif not is_mostly_whole or is_often_too_high:
        why = f"its values are not whole numbers up to {_LAST_SLOT}"
    else:
        return True
    draft.guess.warnings.append(f"{column.name} is left out: {why}. If it is the slot on the screen, set position.")
    return False


def _is_named_as_context(column: Column) -> bool:
    """A prefix may not make it the item's, as in `track_language`, or the end's, as in `exit_surface`."""
    return column.is_named(_CONTEXT) or (column.ends_in(_CONTEXT) and not column.has_word(f"{ITEMS}|end|exit|final"))


def _is_context(draft: Draft, column: Column) -> bool:
    """Returns whether a column can have been known before the play, and warns if not."""
    if leaks(column, draft.outcome):
        draft.guess.warnings.append(
            f"{column.name} is left out: it all but gives the outcome away. If it is known before the play, add it"
            " to context."
        )
        return False
    return True


def _fit_inside(collection: Column, column: Column) -> Fit | None:
    return roles.item_fit(column) if roles.is_inside(column, collection) else None
