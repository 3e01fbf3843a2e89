"""The fixtures of a check."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from inferdiff.plugin.run import PLUGIN_NAME

if TYPE_CHECKING:  # the controller of pytest-xdist loads this too, and needs no torch
    from inferdiff.checks.judge import Judge
    from inferdiff.core.interfaces import Engine
    from inferdiff.core.listed_scores import Baseline
    from inferdiff.core.target import Target
    from inferdiff.inputs.tokens import Inputs
    from inferdiff.plugin.session import Session

__all__ = ["baseline", "engine", "inputs", "judge"]


@pytest.fixture
def judge(request: pytest.FixtureRequest, inferdiff_target: Target) -> Judge:
    session: Session | None = request.config.pluginmanager.get_plugin(PLUGIN_NAME)
    assert session is not None
    return session.judge_for(request.node)


@pytest.fixture
def engine(judge: Judge) -> Engine:
    return judge.subject.engine


@pytest.fixture
def inputs(judge: Judge) -> Inputs:
    return judge.subject.inputs


@pytest.fixture
def baseline(judge: Judge) -> Baseline:
    """The server or the recorded scores that the run names in place of a model."""
    from inferdiff.engines import registry  # late: the controller of pytest-xdist needs no engine

    return registry.BASELINES.open_baseline(judge.subject.options)
