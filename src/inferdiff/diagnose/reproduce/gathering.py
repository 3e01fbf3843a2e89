"""Note in a finding what its script must know, while the model is still loaded."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.golden_files import file_name, read_golden
from inferdiff.checks.goldens import DEFAULT_FOLDER
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.calls import Call, Generate, TokenCall
from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.results import Result
from inferdiff.core.trace import Greedy, Rescored, Trace
from inferdiff.diagnose.reproduce import pinning
from inferdiff.diagnose.reproduce.scripts import KEY, VERSION, part_of
from inferdiff.engines.expressions import NeedsInferdiff
from inferdiff.engines.scripts import Facts, Loaded, Part
from inferdiff.engines.sessions import NEW_TOKENS
from inferdiff.engines.transformers.tokenizer import AutoTokenizerSide
from inferdiff.judge.calibration import LIMITS
from inferdiff.judge.floor import Floor
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.standard import Standard, frame_of
from inferdiff.resources import FIXTURES

_DEFAULT_ROPE_BASE = 1e4
_TASKS = {"decoded_text_matches": "decode", "streamed_text_matches": "stream", "bos_and_eos_match": "frame"}
_TASKS |= {"auto_tokenizer_decodes_as_its_file": "decode"}
_A_QUESTION = [{"role": "user", "content": "Which ferry leaves first?"}]


def add_facts(result: Result, subject: Subject | None) -> None:
    """It never raises: a finding without facts gets a script that replays it."""
    try:
        if subject is None or (subject.target.device, subject.target.dtype) != (result.device, result.dtype):
            return
        found = json.loads(json.dumps(_facts(result, subject), allow_nan=False))
    except NeedsInferdiff as reason:
        found = {"unknown": str(reason)}
    except Exception as error:
        found = {"unknown": f"describing its model failed ({first_line(error)})"}
    result.details[KEY] = found


def _facts(result: Result, subject: Subject) -> Facts:
    part, loaded, python = part_of(result.engine), _loaded(subject), subject.host.worker.python
    found: Facts = {"version": VERSION, "file": _name(loaded.file), "original": _name(loaded.original)}
    found |= part.gather(result, loaded)
    if result.kind == "metadata":
        return found | {"expected": _right_fields(result, subject, part)}
    if part.imports_the_engine and python != sys.executable and result.engine == subject.target.engine:
        found["python"] = str(python)
    if result.suite == "tokenization":
        return found | _right_tokens(result, subject)
    if result.kind == "state":
        return found | {"allowed": _allowed_after_calls(result, subject)}
    if "pinned" in found or not result.request or result.verdict == "crashed" or result.kind in ("rule", "ranking"):
        return found
    call, row = Call.from_json(result.request), result.request.get("row") or 0
    if not isinstance(call, TokenCall):
        return found
    if result.kind == "drift":
        return found | {"pinned": _from_the_golden(subject)}
    if found.get("live"):
        return found | {"steps": _comparable_steps(subject, call, row)}
    pinned = None if call.method == "search" else _from_the_reference(subject, call, row)
    source = found.get("source", "a precise pass of transformers over the weights as stored")
    return found | {"pinned": pinned and pinned | {"source": source}}


def _loaded(subject: Subject) -> Loaded:
    def has(package: str) -> bool:
        try:
            is_own = subject.host.worker.python == sys.executable
            return is_own or bool(subject.host.build("inferdiff.worker.probe:Release", package))
        except NotRun:
            return False

    file, sources = subject.candidate, subject.sources
    is_made = file is not sources.given and subject.options.python is None
    lazily = (lambda: subject.text, lambda: subject.engine, lambda trace: _rescored(subject, trace))
    return Loaded(subject.target.model, subject.plugin, file, sources.original, is_made, subject.release, *lazily, has)


def _name(files: Artifact | None) -> str | None:
    """The folder stands for a revision of the hub, which a script could not pass on with the name."""
    checkpoint = files and files.as_checkpoint()
    if checkpoint and ((checkpoint.on_hub and "@" not in checkpoint.name) or checkpoint.name.startswith("tiny:")):
        return str(checkpoint.name)
    return str(path.absolute()) if (path := getattr(files, "path", None)) else None


def _rescored(subject: Subject, trace: Trace) -> tuple[Rescored, Floor]:
    judge = Judge(subject, Evidence())
    return judge.rescore(judge.comparable(trace))


def _right_fields(result: Result, subject: Subject, part: type[Part]) -> Facts:
    """For each wrong field, the values that would be right. Nothing, unless each is a field that a script can read."""
    sources, rows, expected = subject.sources, result.details.get("metadata"), {}
    right, stated = sources.facts(sources.require_original()), sources.facts(subject.candidate)
    for name in [row["name"] for row in rows if not row["same"]] if rows else subject.differences:
        if not (field := name in stated and part.field(name, stated[name].field, subject.candidate)):
            return {}
        unset = name == facts.ROPE_BASE and right[name].value == _DEFAULT_ROPE_BASE
        no_window = name == facts.WINDOW and None in (right[name].value, *right[name].also)
        expected[field] = [right[name].value, *right[name].also, *[None] * unset, *[0] * no_window]
    return expected


def _right_tokens(result: Result, subject: Subject) -> Facts:
    """What the engine's tokenizer is given, and what the original's makes of it."""
    original, case, text = subject.sources.require_original(), result.input or {}, subject.sources.text
    standard = subject.part("standard", lambda: Standard(original, text))
    task, spaces = _TASKS.get(result.check, "encode"), None
    given: Any = case.get("texts", [])
    expected: Any = [each.tolist() for each in standard.encode(given)]
    if result.check == "chat_template_matches":
        task, given = "chat", case.get("messages", _A_QUESTION)
        expected = vars(text)["tokenizer"].apply_chat_template(given, add_generation_prompt=True, tokenize=False)
    elif task == "frame":
        given, expected, config = ["a"], [frame_of(standard)], original.folder / "tokenizer_config.json"
        overridden = config.is_file() and {"add_bos_token", "add_eos_token"} & json.loads(config.read_bytes()).keys()
        if overridden and [frame_of(AutoTokenizerSide(config.parent))] != expected:
            raise NeedsInferdiff("the original's files disagree on what goes around a prompt")
    elif task != "encode":
        given, expected = expected, standard.decode(expected)
        spaces = "dropped" if not standard.keeps_spaces else "added" if standard.adds_a_space else None
    if not given:
        raise NeedsInferdiff("it came from no text")
    return {"task": task, "given": given, "expected": expected, "spaces": spaces}


def _comparable_steps(subject: Subject, call: Call, row: int) -> int | None:
    """One pass cannot follow a cache across a change of RoPE's frequencies, so the script stops before it."""
    switch, settings = subject.engine.info.rope_switch, call.arguments.get("settings")
    if switch is None or settings is None:
        return None
    traces = call.rows(call.run(subject.engine))[row]
    steps = switch.comparable_steps(len(traces[0].prompt) + len(traces[0].settings.prefix), settings.new_tokens)
    if steps < settings.new_tokens and call.method != "generate":
        raise NeedsInferdiff("its call crosses the length at which RoPE changes")
    return steps


def _from_the_reference(subject: Subject, call: Call, wrong_row: int) -> Facts | None:
    """A turn of a conversation depends on the answers before it, so a right engine must give those too."""
    rows, earlier = call.rows(call.run(subject.engine)), list[list[int]]()
    for row in range(wrong_row + 1) if call.method == "converse" else [wrong_row]:
        [trace] = rows[row]
        trace = trace.head(_comparable_steps(subject, call, row) or len(trace.tokens))
        rescored, floor = _rescored(subject, trace)
        ids, logprobs = pinning.likely(trace, rescored.truth)
        if trace.logits is None and rescored.chosen is not None:
            logprobs = rescored.chosen[:, None]
        if pinned := pinning.pin(trace, ids, logprobs, floor.logprob, floor.limit("token/worst")):
            return pinned | {"row": row, "earlier": earlier}
        if list(trace.tokens) != ids[:, 0].tolist():
            break
        earlier.append(list(trace.tokens))
    return None


def _from_the_golden(subject: Subject) -> Facts | None:
    name = file_name(subject.sources.require_original(), subject.dtype)
    folders = (subject.options.goldens or DEFAULT_FOLDER, FIXTURES / "goldens")
    golden = read_golden(next(folder / name for folder in folders if (folder / name).exists()))
    limit = LIMITS["token/worst"][subject.dtype != "float32"]
    for case in golden.cases:
        call = Generate.of([case.prompt], Greedy(len(case.tokens)))
        [trace] = call.run(subject.engine)
        floor = np.array(case.floor) + Judge(subject, Evidence()).rescore(trace)[1].softmax
        if pinned := pinning.pin(trace, np.array(case.top_tokens), np.array(case.top_logprobs), floor, limit):
            request = call.changed(new_tokens=pinned["step"] + 1).to_json()
            return pinned | {"source": "the golden", "request": request, "row": 0}
    return None


def _allowed_after_calls(result: Result, subject: Subject) -> float:
    assert result.input
    last = result.input["calls"][-1]
    rescored, floor = _rescored(subject, subject.engine.generate([last["prompt"]], Greedy(NEW_TOKENS))[0])
    if last["call"] == "search":
        allowed = floor.limit("beam-score") * floor.of_sum(NEW_TOKENS * float(np.log(rescored.truth.shape[-1])))
    else:
        allowed = floor.limit("logits/worst") * float(floor.logprob.max())
    return float(f"{allowed:.2g}")
