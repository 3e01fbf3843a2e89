"""The pytest hooks around the call of a check: its draws, its diagnosis, and a replay in its place."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from inferdiff.checks.subject import Judge
from inferdiff.inputs.seeding import seed_alone
from inferdiff.runner import whole_checks


@pytest.hookimpl(wrapper=True, specname="pytest_pyfunc_call")
def pytest_diagnose(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    if not isinstance(judge := pyfuncitem.funcargs.get("judge"), Judge):
        return (yield)
    with seed_alone(), whole_checks.diagnosed(judge):
        return (yield)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    judge = pyfuncitem.funcargs.get("judge")
    return (isinstance(judge, Judge) and whole_checks.replayed(judge)) or None
