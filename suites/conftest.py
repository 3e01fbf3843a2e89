"""Starts inferdiff in a pytest run that collects the suites, and gives the checks their fixtures."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from inferdiff.engines.base import Engine
from inferdiff.errors import UsageError
from inferdiff.harness import whole_checks
from inferdiff.harness.inputs import Inputs
from inferdiff.harness.judging import Judge
from inferdiff.harness.plan import Target
from inferdiff.harness.session import PLUGIN_NAME, Session
from inferdiff.options import from_flags


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(PLUGIN_NAME):
        try:
            options = from_flags(config.option)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from error
        config.pluginmanager.register(Session(options), PLUGIN_NAME)


@pytest.hookimpl(wrapper=True, specname="pytest_pyfunc_call")
def pytest_diagnose(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    judge = pyfuncitem.funcargs.get("judge")
    with whole_checks.diagnosed(judge) if isinstance(judge, Judge) else contextlib.nullcontext():
        return (yield)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    judge = pyfuncitem.funcargs.get("judge")
    return (isinstance(judge, Judge) and whole_checks.replayed(judge)) or None


@pytest.fixture
def judge(request: pytest.FixtureRequest, inferdiff_target: Target) -> Judge:
    session = request.config.pluginmanager.get_plugin(PLUGIN_NAME)
    assert isinstance(session, Session)
    return session.judge_for(request.node)


@pytest.fixture
def engine(judge: Judge) -> Engine:
    return judge.subject.engine


@pytest.fixture
def inputs(judge: Judge) -> Inputs:
    return judge.subject.inputs
