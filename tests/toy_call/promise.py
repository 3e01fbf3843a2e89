"""What an ``Embed`` promises. test_new_engine.py copies this to checks/embedding.py."""

import numpy as np
from inferdiff.core.calls.embed import Embed

from inferdiff.checks.promises import promise_of
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import ExpectedOutput, Finding


@promise_of(Embed)
def same_as_alone(judge, call, vectors):
    recorder = judge.subject.recorder
    for prompt, vector in zip(call.prompts, vectors, strict=True):
        [alone] = recorder.run(Embed((prompt,)))
        judge.evidence.record(Aspect.CALLS, Against.ITSELF)
        if not np.array_equal(vector, alone):
            finding = Finding("embedding", "A prompt gets another vector in a batch than it gets alone.")
            finding.origin = recorder.origin_of(vector)
            finding.expected_output = ExpectedOutput(alone.tolist())
            raise finding
