"""No result depends on the calls that came before it."""

from __future__ import annotations

import contextlib

from inferdiff.checks.judge import Judge
from inferdiff.checks.state.orders import CallOrders
from inferdiff.plugin.declarations import costs, needs, one_dtype
from inferdiff.runner.cases import run_cases


@needs("state")
@one_dtype()
@costs(6, rank=55)
def test_call_order_changes_nothing(judge: Judge) -> None:
    """Exact: after any calls, settings, abandoned streams, failures and resets, a result is a fresh engine's."""
    with contextlib.closing(CallOrders(judge)) as orders:
        run_cases(judge, orders)
