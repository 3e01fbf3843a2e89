"""The pytest hooks around the call of a check: its draws, its diagnosis, and a replay in its place."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from inferdiff.harness import whole_checks
from inferdiff.harness.judging import Judge
from inferdiff.harness.seeding import seed_alone


@pytest.hookimpl(wrapper=True, specname="pytest_pyfunc_call")
def pytest_diagnose(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    if not isinstance(judge := pyfuncitem.funcargs.get("judge"), Judge):
        return (yield)
    with seed_alone(), whole_checks.diagnosed(judge):
        return (yield)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    judge = pyfuncitem.funcargs.get("judge")
    return (isinstance(judge, Judge) and whole_checks.replayed(judge)) or None
