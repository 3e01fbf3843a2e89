"""The pytest hook around the call of a check."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from inferdiff.inputs.seeding import seed_alone
from inferdiff.plugin.collection import target_of


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    if not target_of(pyfuncitem):  # a host project's own test
        return (yield)
    with seed_alone():
        return (yield)
