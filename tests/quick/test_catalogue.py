"""Each fault of the catalogue that needs no pinned engine is caught by the checks that the catalogue names."""

import pytest

import faults


@pytest.mark.parametrize("fault", faults.as_parameters(pinned=False))
def test_fault_is_caught(fault):
    faults.assert_caught(fault)
