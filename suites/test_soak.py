"""A server that has worked for a while answers as it did at first."""

from __future__ import annotations

from inferdiff.checks.itself import soak
from inferdiff.checks.judge import Judge
from inferdiff.core.serving import Server
from inferdiff.plugin.declarations import compares_output, costs, needs, sends
from inferdiff.runner.cases import run_cases
from inferdiff.runner.cost import LAST

pytestmark = compares_output()


@needs("soak")
@costs(2, rank=LAST)
@sends(soak.traffic)
def test_probes_do_not_drift(engine: Server, judge: Judge) -> None:
    """Up to the server's own variation: under mixed load, probes keep the scores that they got at the start."""
    run_cases(judge, soak.Soak(judge, engine))
