"""Notices when something that some records should have does not come, or stops coming."""

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array

_TIMES_THE_USUAL_GAP = 20


class Absence(Struct):
    """Counts the records in a row that lack something.

    Such a run is too long once it has reached both a given `patience` and 20 times the usual gap.
    """

    run: int = 0
    """How many records have come since the last that had it."""
    seen: int = 0
    """How many records have had it."""
    earlier: int = 0
    """How many records came before the run."""

    @property
    def run_text(self) -> str:
        """The run in words, as in "the last 1,000"."""
        return f"{'last' if self.seen else 'first'} {self.run:,}"

    def limit(self, patience: int) -> int:
        return max(patience, _TIMES_THE_USUAL_GAP * self.earlier // max(self.seen, 1))

    def is_too_long(self, patience: int) -> bool:
        return self.run >= self.limit(patience)

    def add(self, has_it: bool, patience: int) -> bool:
        """Counts one record, and returns whether the run has just become too long."""
        if not has_it:
            self.run += 1
            return self.run == self.limit(patience)
        if self.run and not self.is_too_long(patience):  # an outage says nothing of the usual gap
            self.earlier += self.run
        self.earlier += 1
        self.seen += 1
        self.run = 0
        return False

    def add_many(self, have_it: Array, patience: int) -> list[tuple[int, "Absence"]]:
        """Counts a batch of records. Returns each row at which a run became too long, with the counts at that row."""
        if not self.run and have_it.all():
            self.seen += len(have_it)
            self.earlier += len(have_it)
            return []
        found = []
        start = 0
        rows = np.flatnonzero(have_it)
        runs = np.diff(rows, prepend=-1 - self.run, append=len(have_it)) - 1
        # Only a run that reaches `patience`, and the unfinished last one, need a step of their own.
        for number in [*np.flatnonzero(runs[:-1] >= patience).tolist(), len(rows)]:
            self.seen += number - start
            self.earlier += int(runs[start:number].sum()) + number - start
            self.run = int(runs[number])
            stop = int(rows[number]) if number < len(rows) else len(have_it)
            if self.is_too_long(patience):
                limit = self.limit(patience)
                row = stop - self.run + limit - 1
                if row >= 0:  # otherwise it became too long in an earlier batch
                    found.append((row, Absence(run=limit, seen=self.seen, earlier=self.earlier)))
            if number < len(rows):
                self.add(True, patience)
            start = number + 1
        return found
