"""The private names of Hypothesis that inputs/seeding.py uses. If this fails, a release has changed them."""

import importlib
import sys

import hypothesis
from hypothesis import strategies as st

from inferdiff.inputs.seeding import seed_alone


def drawn():
    found = []

    @hypothesis.seed(0)
    @hypothesis.settings(max_examples=300, database=None, deadline=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.integers(10**9, 10**10))
    def keep(value):
        found.append(value)

    keep()
    return found


def test_the_constants_of_a_local_module_change_no_draw(tmp_path, monkeypatch):
    constants = list(range(7_654_321_000, 7_654_321_200))
    with seed_alone():
        before = drawn()
    (tmp_path / "some_constants.py").write_text(f"VALUES = {constants}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "some_constants", importlib.import_module("some_constants"))
    assert set(drawn()) & set(constants), "Hypothesis draws no local constants, so seed_alone may be unnecessary"
    with seed_alone():
        assert drawn() == before
