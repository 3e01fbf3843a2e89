"""No result depends on the calls that came before it."""

from __future__ import annotations

from inferdiff.harness.collection import needs, one_dtype
from inferdiff.harness.judging import Judge
from inferdiff.harness.state import CallOrder


@needs("state")
@one_dtype()
def test_call_order_changes_nothing(judge: Judge) -> None:
    """Exact: after any calls, settings, abandoned streams, failures and resets, a result is a fresh engine's."""
    CallOrder(judge).changes_nothing()
