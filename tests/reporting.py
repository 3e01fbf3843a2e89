"""Results for the tests of the report, its history and its exports."""

from dataclasses import asdict

from inferdiff.judge.repetition import measure_repetition
from inferdiff.report.folder import OutputFolder
from inferdiff.report.summary import Summary
from records import a_result

HOSTILE = "</script></samp><img src=x onerror=alert(1)> \"'{{ 7*7 }} &nbsp; &lt;  \x1b[2J\n=1+1"
KNOWN = {
    "id": "beam-state",
    "status": "fault",
    "cause": "State does not follow its beam.",
    "versions": "transformers >=4.39,<5.13",
    "workaround": "Use one beam.",
}


def tokens(*texts):
    return [{"text": text, "top": [[text, -0.5], [f"rival of {text}", -2.0]]} for text in texts]


DIAGNOSIS = {
    "needs": "The fault needs 2 or more beams. It also shows in any dtype.",
    "position": 1,
    "module": "layers.1.mlp",
    "limit": 40,
    "by_position": [0.9, 5e4, None],
    "by_layer": [{"module": "layers.0.mlp", "multiple": 0.0}, {"module": "layers.1.mlp", "multiple": 3e4}],
    "output": tokens("The", " of", " of", " of", " of"),
    "expected": tokens("The", " cat", " sat", " down"),
}


def finding(**changes):
    return a_result(**{"verdict": "diverged", "reason": "It is off.", "input": {"prompt": [5]}} | changes)


def generation(text, width=None):
    signs = asdict(measure_repetition(text))
    return {"prompt": text, "text": text, "width": width, "score": -1.0, "repetition": signs}


def on(day, *results, **run):
    """Makes the results those of one run."""
    usual = {"id": f"run-{day}", "started": f"2026-03-{day:02}T01:00:00+00:00", "profile": "quick", "seed": 0}
    for result in results:
        result.run = usual | {"planned": len(results), "environment": {"transformers": "5.1"}} | run
    return list(results)


def write(folder, *results):
    output = OutputFolder(folder)
    for result in results:
        output.add(result)
    output.close()
    return Summary(results)
