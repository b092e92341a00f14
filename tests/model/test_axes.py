"""Carrying arrays by the names along their axes."""

import numpy as np
import pytest

from deepgbm.model.axes import NOWHERE, Axes, carry, carry_array

OLD = ["x", "y", "z"]
NEW = ["z", "w", "x"]


def test_entries_follow_their_names_along_every_axis_and_added_ones_are_filled():
    square = np.arange(9, dtype=np.float32).reshape(3, 3)
    carried = carry_array(square, Axes(OLD, OLD), Axes(NEW, NEW, fill=[-1, -2, -3]))
    assert carried.tolist() == [[8, -2, 6], [-1, -2, -3], [2, -2, 0]]
    assert carried.dtype == np.float32


def test_an_empty_axis_can_grow():
    carried = carry_array(np.zeros((2, 0)), Axes("rows", []), Axes("rows", ["x"], fill=7))
    assert carried.tolist() == [[7], [7]]


def test_places_follow_their_names_or_lead_nowhere():
    places = np.array([0, 1, 2, NOWHERE])
    carried = carry_array(places, Axes("chosen", places_in=OLD), Axes("chosen", places_in=NEW))
    assert carried.tolist() == [2, NOWHERE, 0, NOWHERE]


def test_unnamed_entries_stay_behind_the_named_ones():
    carried = carry_array(np.array([1, 2, 3, 4, 5]), Axes([*OLD, ...]), Axes(["y", "w", ...]))
    assert carried.tolist() == [2, 0, 4, 5]


def test_a_state_keeps_what_is_undeclared_and_gains_nothing_that_it_lacks():
    def axes(names):
        return {"unsaved": Axes(names), "saved": Axes(names)}

    carried = carry({"other": np.ones(2), "saved": np.array([1, 2, 3])}, axes(OLD), axes(NEW))
    assert {name: array.tolist() for name, array in carried.items()} == {"other": [1, 1], "saved": [3, 0, 1]}


def test_a_declaration_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="4 entries is declared with 3 names"):
        carry_array(np.zeros(4), Axes(OLD), Axes(NEW))
