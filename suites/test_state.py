"""No result depends on the calls that came before it."""

from __future__ import annotations

from inferdiff.checks.state import CallOrder
from inferdiff.checks.subject import Judge
from inferdiff.plugin.collection import needs, one_dtype


@needs("state")
@one_dtype()
def test_call_order_changes_nothing(judge: Judge) -> None:
    """Exact: after any calls, settings, abandoned streams, failures and resets, a result is a fresh engine's."""
    CallOrder(judge).changes_nothing()
