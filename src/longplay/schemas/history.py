"""The features that a user's listening history gives each candidate."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from longplay.schemas.columns import Ints, Selection, offsets_of
from longplay.schemas.lists import concatenated_offsets, indexes_in

MEASURES = "time", "share", "recent_time", "recent_share", "plays"
"""What history says of each thing that a candidate may have in common with the user's plays.

A time is log(1 + minutes), `plays` is log(1 + plays), and a share is of all the user's plays. The recent ones count
older plays for less.
"""
WHOLE_PLAY_S = 60.0
"""A shorter play counts as part of one. A longer one counts as one, so that a night's sleep does not hide a taste."""


class History(Struct):
    """The column of what each impression's user had listened to, with a row of `values` for each candidate.

    Every value is 0 or more. A 0 means no listening, and a feature that `names` lacks must count the same as a 0: the
    names grow as the catalogue gains categories, and a server learns of a new one before the learners do.
    """

    names: list[str]
    """The name of each column of `values`, such as "history.genre.share"."""
    values: npt.NDArray[np.float32]
    first: Ints
    """The row of each impression's first candidate, and at the end the number of rows."""
    user_cluster: Ints
    """Each impression's user's cluster, or -1."""

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        return cls(
            names=names,
            values=np.concatenate([part.columns(names) for part in parts]),
            first=concatenated_offsets([part.first for part in parts]),
            user_cluster=np.concatenate([part.user_cluster for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.user_cluster)

    def __getitem__(self, impressions: Selection) -> Self:
        starts = self.first[:-1][impressions]
        stops = self.first[1:][impressions]
        is_span = isinstance(impressions, slice) and len(starts) > 0
        candidates = slice(starts[0], stops[-1]) if is_span else indexes_in(starts, stops)
        return type(self)(
            names=self.names,
            values=self.values[candidates],
            first=offsets_of(stops - starts),
            user_cluster=self.user_cluster[impressions],
        )

    def only(self, chosen: Ints, impressions: Selection = slice(None)) -> Self:
        """Returns these impressions, each with its chosen candidate alone."""
        return type(self)(
            names=self.names,
            values=self.values[self.first[:-1][impressions] + chosen],
            first=np.arange(len(chosen) + 1),
            user_cluster=self.user_cluster[impressions],
        )

    def columns(self, names: list[str]) -> npt.NDArray[np.float32]:
        """Returns the values under these names, with 0 for a name that it lacks."""
        if names == self.names:
            return self.values
        values = np.zeros((len(self.values), len(names)), np.float32)
        for column, name in enumerate(names):
            if name in self.names:
                values[:, column] = self.values[:, self.names.index(name)]
        return values
