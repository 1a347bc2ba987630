"""The fuzz targets. Each is a generator that draws inputs from a `Random`, and yields each before it tries it."""

import random
import warnings

from tests.fuzz import events, files, settings

TARGETS = {
    target.__name__: target
    for target in (
        *(events.validation, events.catalogue, events.requests, events.python_objects, events.pipeline),
        *(events.pages, events.page_requests, events.page_pipeline),
        *(files.json_events, files.csv_tables, files.json_tables, files.sql, files.guesses),
        *(settings.durations, settings.settings),
    )
}


def fuzz(target, seed):
    """Returns how many inputs were tried. An error gets a note with its seed and the last input."""
    count, last = 0, None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", category=RuntimeWarning, module="longplay")
            for last in TARGETS[target](random.Random(f"{target} {seed}")):  # noqa: B007
                count += 1
    except BaseException as error:  # a panic in polars is no Exception
        error.add_note(f"To repeat: python -m tests.fuzz.run {target} --seed {seed} --seeds 1\nInput: {last!a:.3000}")
        raise
    return count
