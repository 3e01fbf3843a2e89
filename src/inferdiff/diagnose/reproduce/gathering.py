"""Note in a finding what its script must know, while the model is still loaded."""

from __future__ import annotations

import json
import sys

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.golden_files import file_name, read_golden
from inferdiff.checks.goldens import DEFAULT_FOLDER
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.requests import Request
from inferdiff.core.results import Result
from inferdiff.core.trace import Greedy
from inferdiff.diagnose.reproduce import pinning
from inferdiff.diagnose.reproduce.facts import KEY, Context, NeedsInferdiff
from inferdiff.diagnose.reproduce.script_facts import metadata_facts, model_facts, tokenizer_facts
from inferdiff.diagnose.reproduce.server_facts import server_facts
from inferdiff.engines.sessions import NEW_TOKENS
from inferdiff.judge.calibration import LIMITS
from inferdiff.models import weights
from inferdiff.models.ctranslate2 import Ct2Folder
from inferdiff.resources import FIXTURES

_PLAIN_ROPE = 512
"""Tokens. Further on, two engines' float32 RoPE tables differ by more than a script's floor shows."""


def add_facts(result: Result, subject: Subject | None) -> None:
    """It never raises: a finding without facts gets a script that replays it."""
    try:
        if subject is None or (subject.target.device, subject.target.dtype) != (result.device, result.dtype):
            return
        facts = json.loads(json.dumps(_facts(result, subject), allow_nan=False))
    except NeedsInferdiff as reason:
        facts = {"unknown": str(reason)}
    except Exception as error:
        facts = {"unknown": f"describing its model failed ({first_line(error)})"}
    result.details[KEY] = facts


def _facts(result: Result, subject: Subject) -> Context:
    if subject.pairing.spec.third_party:
        raise NeedsInferdiff("its engine is driven through an adapter")
    if subject.pairing.served:
        return server_facts(result, subject)
    facts = model_facts(result, subject)
    python = subject.host.worker.python
    if python != sys.executable and result.engine == subject.target.engine and result.kind != "metadata":
        facts["python"] = str(python)
    if result.kind == "metadata":
        return facts | metadata_facts(result, subject)
    if result.suite == "tokenization":
        return facts | tokenizer_facts(result, subject)
    if result.kind == "state":
        return facts | {"allowed": _allowed_after_calls(result, subject)}
    if not result.request or result.verdict == "crashed" or result.kind in ("rule", "ranking"):
        return facts
    call = Request.from_json(result.request)
    if result.kind == "drift":
        return facts | {"pinned": _from_the_golden(subject)}
    if _has_a_plain_reference(subject, call, facts):
        return facts | {"live": True, "steps": _comparable_steps(subject, call, result.request.get("row") or 0)}
    return facts | {"pinned": None if call.method == "search" else _from_the_reference(result, subject, call)}


def _has_a_plain_reference(subject: Subject, call: Request, facts: Context) -> bool:
    """Whether a plain pass of transformers, with the floor that a script can measure, is a fair other side."""
    file, original = subject.candidate, subject.sources.original
    if original is None or call.settings.get("cache") == "float8":
        return False
    if not isinstance(file, Ct2Folder):
        return file is original
    floats, integers = file.storage()
    whole = not integers and floats in ("float32", weights.stored_dtype(original.folder))
    prompts = call.arguments.get("prompts") or [call.arguments.get("tokens") or call.arguments["shared"]]
    gives_logits = not facts["chosen_only"] and not (file.encoder_decoder and call.method == "prefill")
    short = max(map(len, prompts)) <= _PLAIN_ROPE
    return whole and short and gives_logits and subject.dtype == "float32" and _has_transformers(subject)


def _has_transformers(subject: Subject) -> bool:
    try:
        return subject.host.worker.python == sys.executable or bool(
            subject.host.build("inferdiff.worker.probe:Release", "transformers")
        )
    except NotRun:
        return False


def _comparable_steps(subject: Subject, call: Request, row: int) -> int | None:
    """One pass cannot follow a cache across a change of RoPE's frequencies, so the script stops before it."""
    switch, settings = subject.engine.info.rope_switch, call.arguments.get("settings")
    if switch is None or settings is None:
        return None
    traces = call.rows(call.run(subject.engine))[row]
    steps = switch.comparable_steps(len(traces[0].prompt) + len(traces[0].settings.prefix), settings.new_tokens)
    if steps < settings.new_tokens and call.method != "generate":
        raise NeedsInferdiff("its call crosses the length at which RoPE changes")
    return steps


def _from_the_reference(result: Result, subject: Subject, call: Request) -> Context | None:
    """A turn of a conversation depends on the answers before it, so a right engine must give those too."""
    rows, wrong_row = call.rows(call.run(subject.engine)), result.request.get("row") or 0
    own = isinstance(subject.candidate, Ct2Folder) and subject.sources.original is None
    source = "this folder's plainest path" if own else "a precise pass of transformers over the weights as stored"
    for row in range(wrong_row + 1) if call.method == "converse" else [wrong_row]:
        [trace] = rows[row]
        trace = trace.head(_comparable_steps(subject, call, row) or len(trace.tokens))
        rescored, floor = Judge(subject, Evidence()).rescore(trace)
        ids, logprobs = pinning.likely(trace, rescored.truth)
        if trace.logits is None and rescored.chosen is not None:
            logprobs = rescored.chosen[:, None]
        if pinned := pinning.pin(trace, ids, logprobs, floor.logprob, floor.limit("token/worst")):
            answers = trace.settings.prefix if call.method == "converse" else ()
            return pinned | {"source": source, "row": row, "answers": answers}
        if list(trace.tokens) != ids[:, 0].tolist():
            break
    return None


def _from_the_golden(subject: Subject) -> Context | None:
    name = file_name(subject.sources.require_original(), subject.dtype)
    folders = (subject.options.goldens or DEFAULT_FOLDER, FIXTURES / "goldens")
    golden = read_golden(next(folder / name for folder in folders if (folder / name).exists()))
    limit = LIMITS["token/worst"][subject.dtype != "float32"]
    for case in golden.cases:
        call = Request("generate", {"prompts": [case.prompt], "settings": Greedy(len(case.tokens))})
        [trace] = call.run(subject.engine)
        floor = np.array(case.floor) + Judge(subject, Evidence()).rescore(trace)[1].softmax
        if pinned := pinning.pin(trace, np.array(case.top_tokens), np.array(case.top_logprobs), floor, limit):
            request = call.changed(new_tokens=pinned["step"] + 1).to_json()
            return pinned | {"source": "the golden", "request": request, "row": 0, "answers": ()}
    return None


def _allowed_after_calls(result: Result, subject: Subject) -> float:
    assert result.input
    last = result.input["calls"][-1]
    [trace] = subject.engine.generate([last["prompt"]], Greedy(NEW_TOKENS))
    rescored, floor = Judge(subject, Evidence()).rescore(trace)
    if last["call"] == "search":
        allowed = floor.limit("beam-score") * floor.of_sum(NEW_TOKENS * float(np.log(rescored.truth.shape[-1])))
    else:
        allowed = floor.limit("logits/worst") * float(floor.logprob.max())
    return float(f"{allowed:.2g}")
