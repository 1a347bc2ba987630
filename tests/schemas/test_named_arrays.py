"""An array with named axes is read by label, and keeps what new labels still name."""

import numpy as np
import pytest
from msgspec import Struct

from longplay.schemas.named_arrays import NamedArray, named_arrays_in
from longplay.schemas.packing import decode, encode


@pytest.fixture
def table():
    """The tens say which policy an entry is of, and the units which metric."""
    axes = {"policy": ["a", "b", "c"], "metric": ["saved", "streamed"]}
    return NamedArray(axes, np.array([[11.0, 12.0], [21.0, 22.0], [31.0, 32.0]]))


def test_it_is_read_by_label_in_any_order_of_the_axes(table):
    assert table.at(metric="saved", policy="b") == 21
    assert table.at(policy="c").tolist() == [31, 32]
    assert table.at(metric="streamed").tolist() == [12, 22, 32]


def test_an_unknown_label_or_axis_is_an_error(table):
    with pytest.raises(ValueError, match="'d'"):
        table.at(policy="d")
    with pytest.raises(KeyError, match="segment"):
        table.at(segment="a")


def test_what_is_read_is_a_view_of_the_plain_array(table):
    table.at(policy="a", metric="streamed")[...] += 100
    assert table.array.tolist() == [[11, 112], [21, 22], [31, 32]]


def test_what_keeps_its_labels_is_kept_wherever_it_moves_and_the_rest_starts_from_0(table):
    table.follow({"policy": ["c", "new", "a"], "metric": ["shared", "streamed", "saved"]})
    assert table.array.tolist() == [[0, 32, 31], [0, 0, 0], [0, 12, 11]]
    assert table.array.flags.c_contiguous
    assert table.labels("policy") == ["c", "new", "a"]


def test_an_axis_that_is_not_named_stays_and_one_that_it_lacks_is_ignored(table):
    table.follow({"metric": ["streamed"], "pair": []}, afresh={"pair": ["a"]})
    assert table.array.tolist() == [[12], [22], [32]]


def test_a_label_may_start_afresh_under_its_old_name(table):
    table.follow({"policy": ["b", "a"]}, afresh={"policy": ["a"]})
    assert table.array.tolist() == [[21, 22], [0, 0]]


def test_a_label_that_was_dropped_comes_back_empty_and_entries_keep_their_shape():
    table = NamedArray.zeros((2,), policy=["a"])
    table.array += 5
    table.follow({"policy": []})
    table.follow({"policy": ["a", "b"]})
    assert table.array.tolist() == [[0, 0], [0, 0]]


def test_a_copy_keeps_its_own_labels_and_numbers(table):
    copy = table.copy()
    table.array += 1
    table.follow({"policy": ["c"]})
    assert copy.at(policy="a").tolist() == [11, 12]


def test_it_is_stored_with_its_labels_in_the_order_of_its_axes():
    table = NamedArray.zeros(pair=[("a", "b"), ("a", "c")], cluster=range(3))
    table.array[1, 2] = 7
    loaded = decode(encode(table), NamedArray)
    assert list(loaded.axes.items()) == [("pair", [("a", "b"), ("a", "c")]), ("cluster", [0, 1, 2])]
    assert loaded.at(pair=("a", "c"), cluster=2) == 7


def test_every_named_array_in_a_state_is_found_once():
    class State(Struct):
        own: object
        others: dict
        name: str = "a"

    tables = [NamedArray.zeros(policy=[name]) for name in "abc"]
    state = State(tables[0], {"x": [tables[1], None], "y": State(tables[2], {"plain": np.zeros(2)})})
    assert [each.labels("policy") for each in named_arrays_in(state)] == [["a"], ["b"], ["c"]]
