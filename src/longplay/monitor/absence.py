"""Notices when something that some records should have does not come, or stops coming."""

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array

_TIMES_THE_USUAL_GAP = 20


class Absence(Struct):
    """A run of records without something is too long once it has passed a `patience`, and 20 of its usual gaps."""

    run: int = 0
    """How many records have come since the last that had it."""
    seen: int = 0
    earlier: int = 0
    """How many records came before the run."""

    @property
    def run_text(self) -> str:
        """Which records the run is, as in "the last 1,000"."""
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
        # An outage says nothing of the usual gap.
        self.earlier += 1 + (0 if self.is_too_long(patience) else self.run)
        self.seen += 1
        self.run = 0
        return False

    def add_many(self, have_it: Array, patience: int) -> list[tuple[int, "Absence"]]:
        """Returns the row at which each run became too long, with the counts as they were there."""
        if not self.run and have_it.all():
            self.seen += len(have_it)
            self.earlier += len(have_it)
            return []
        found = []
        start = 0
        rows = np.flatnonzero(have_it)
        runs = np.diff(rows, prepend=-1 - self.run, append=len(have_it)) - 1
        # Only a run that reaches `patience` needs a look of its own.
        for number in [*np.flatnonzero(runs[:-1] >= patience).tolist(), len(rows)]:
            self.seen += number - start
            self.earlier += int(runs[start:number].sum()) + number - start
            self.run = int(runs[number])
            stop = int(rows[number]) if number < len(rows) else len(have_it)
            if self.is_too_long(patience) and (row := stop - self.run + self.limit(patience) - 1) >= 0:
                found.append((row, Absence(self.limit(patience), self.seen, self.earlier)))
            if number < len(rows):
                self.add(True, patience)
            start = number + 1
        return found
