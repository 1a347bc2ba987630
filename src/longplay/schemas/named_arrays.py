"""An array that is stored with the labels along its leading axes, such as the names of policies and of metrics.

The settings may name other policies and metrics when a checkpoint is loaded. Since each array knows its own labels, all
that is still named is then found again, wherever it stands in the new settings.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct, structs

from longplay.schemas.columns import Floats

Label = str | int | tuple[str, str]
"""A name, the number of a cluster, or a pair of names."""


class NamedArray(Struct):
    """An array that is read by label. A kernel takes the plain `array`, and may add to it in place.

    >>> plays = NamedArray.zeros(policy=["old", "new"], metric=["saved"], entry_shape=(2,))
    >>> plays.at(policy="new", metric="saved")[:] = 3, 4
    >>> plays.follow({"policy": ["new", "newer"]})
    >>> plays.at(metric="saved").tolist()
    [[3.0, 4.0], [0.0, 0.0]]
    """

    axes: dict[str, list[Label]]
    """The labels along each leading axis, in the order of the axes. A list is replaced, and never changed."""
    array: Floats

    @classmethod
    def zeros(cls, entry_shape: tuple[int, ...] = (), **axes: Sequence[Label]) -> Self:
        """Returns an array with these leading axes. `entry_shape` is the shape of the rest, which has no labels."""
        sizes = [len(labels) for labels in axes.values()]
        return cls({axis: list(labels) for axis, labels in axes.items()}, np.zeros((*sizes, *entry_shape)))

    def labels(self, axis: str) -> list[Any]:
        return self.axes[axis]

    def place(self, axis: str, label: Label) -> int:
        """Returns the index of a label along its axis."""
        return self.axes[axis].index(label)

    def at(self, **labels: Label) -> Floats:
        """Returns a view of what has these labels. Each axis that is not named stays whole."""
        index: dict[str, int | slice] = dict.fromkeys(self.axes, slice(None))
        for axis, label in labels.items():
            index[axis] = self.place(axis, label)
        view: Floats = self.array[*index.values(), ...]
        return view

    def with_array(self, array: Floats) -> Self:
        """Returns another array of the same shape, under the same labels."""
        return type(self)(self.axes, array)

    def copy(self) -> Self:
        return self.with_array(self.array.copy())

    def follow(
        self, labels: Mapping[str, Sequence[Label]], afresh: Mapping[str, Collection[Label]] | None = None
    ) -> None:
        """Takes on new labels. What has the same labels as before is kept, and the rest starts from 0.

        `labels` and `afresh` are by axis, and may name axes that this array lacks. An axis that `labels` does not name
        stays as it is. The labels in `afresh` start from 0 even if they were there before.
        """
        axes = {axis: list(labels.get(axis, old)) for axis, old in self.axes.items()}
        sources = []
        targets = []
        for axis, new in axes.items():
            dropped = afresh.get(axis, ()) if afresh else ()
            old_places = {label: place for place, label in enumerate(self.axes[axis]) if label not in dropped}
            kept = [place for place, label in enumerate(new) if label in old_places]
            sources.append([old_places[new[place]] for place in kept])
            targets.append(kept)
        array = self.zeros(self.array.shape[len(axes) :], **axes).array
        array[np.ix_(*targets)] = self.array[np.ix_(*sources)]
        self.axes = axes
        self.array = array


def named_arrays_in(value: object) -> Iterator[NamedArray]:
    """Yields every `NamedArray` that a value holds, at any depth of structs, dicts and lists."""
    if isinstance(value, NamedArray):
        yield value
    elif isinstance(value, Struct):
        yield from named_arrays_in(structs.astuple(value))
    elif isinstance(value, dict):
        yield from named_arrays_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from named_arrays_in(member)
