"""A server's answers come back from their JSON as they were, and a tape gives each as often as it was given."""

import json
import math
from dataclasses import fields, replace

import numpy as np
import pytest

from inferdiff.core import stored_answers
from inferdiff.core.calls import TokenizePrompt
from inferdiff.core.errors import Breach, Crash, Finding, NoOutput, NotRun, Refused
from inferdiff.core.probe import Probe
from inferdiff.core.responses import ChatResponse, Choice, TokenLogprob, ToolCall
from inferdiff.core.serving import Exchange, PromptScores, Reply, ScheduleReplies, Shown
from inferdiff.core.tape import Answer, SealedTape, Tape, key_of
from inferdiff.core.trace import Forced, Greedy, Precision
from inferdiff.engines.server.spelling import spelled_texts
from inferdiff.models.text import Text

TOP = np.array([[3, -1], [4, 5]]), np.array([[-0.1, -math.inf], [math.nan, -1 / 3]])
REPLY = Reply((1, 2), (3, 4), Greedy(2, prefix=(9,)), Precision.plain("float16"), top=TOP, logprobs=TOP[1][:, 0])
STEPS = [
    TokenLogprob(7, -math.inf, [(7, -1 / 3), ("7", math.nan)], b"\xff", {7: "nan"}, {7: b"\xe6"}, {7: b""}),
    TokenLogprob("12", -1e-300, [("null", 0.0), ("\ud800", -2.0)]),
]
CHOICE = Choice(1, "null", "inf", "", [ToolCall(0, "f", "{}", "1")], "stop", STEPS, [7, 8], [[(1, -0.5, 2)]])


def through_json(answer):
    return stored_answers.from_json(json.loads(json.dumps(stored_answers.to_json(answer), allow_nan=False)))


@pytest.mark.parametrize(
    "result",
    [
        None,
        [REPLY, replace(REPLY, top=None, text="a", asked_apart=(1,), body={"prompt": [1]}, counted_prompt=2)],
        replace(REPLY, settings=Forced(2), bounded=(0,), unread=(1,), path="alone"),
        replace(REPLY, tokens=(), top=(TOP[0][:0], TOP[1][:0]), logprobs=np.array([])),
        ScheduleReplies([None, REPLY], overlapped=True),
        Exchange("/v1/chat/completions", {"seed": 1, "stop": ["1"]}, ChatResponse([CHOICE], 3, prompt_text="null")),
        PromptScores([[(1, -math.inf, 2)]]),
        Shown("12", Probe("/apply-template", {"messages": []}, keys=("prompt", 0, "0"))),
        Shown([1, 2], Probe("/tokenize", {})),
    ],
    ids=lambda result: type(result).__name__,
)
def test_a_result_keeps_every_type_and_digit(result):
    with np.printoptions(precision=17):
        assert repr(through_json(Answer(result)).result) == repr(result)


def test_only_the_fields_that_no_server_fills_are_left_out_of_a_reply():
    left_out = {field.name for field in fields(Reply)} - set(stored_answers.StoredReply.__struct_fields__)
    assert left_out == {"logits", "score", "divisor", "routes", "default_attention", "temperature"}


@pytest.mark.parametrize("error", [Refused("no"), NoOutput("none"), NotRun("null"), Crash("crash:HTTP500", "It fell.")])
def test_an_error_keeps_its_class(error):
    again = through_json(Answer(error=error)).error
    assert (type(again), str(again)) == (type(error), str(error))


def test_a_finding_keeps_what_known_issues_match_on():
    finding = Finding("reply", Breach("two-scores", "It has two."))
    finding.remark("first-request", "At once.")
    finding.hint = "Restart it."
    finding.details["probe"] = {"path": "/v1/completions"}
    assert vars(through_json(Answer(error=finding)).error) == vars(finding)


@pytest.mark.parametrize("stored", [{}, {"pickle": ""}, {"replies": [{}]}, {"exchange": 1}, {"finding": {"kind": 1}}])
def test_anything_else_is_refused(stored):
    with pytest.raises(ValueError, match=r"\w"):
        stored_answers.from_json(stored)


CALL = TokenizePrompt("a")
KEPT = {key_of("", CALL.to_json()): [Answer("kept")]}


def test_a_tape_asks_only_for_what_it_lacks_and_says_so_only_if_it_gave_a_kept_answer():
    written = []
    tape = Tape(KEPT, "from yesterday", lambda key, answer: written.append(answer.result))
    assert (tape.answer("another command", CALL, lambda: "other"), tape.origin) == ("other", None)
    assert [tape.answer("", CALL, lambda: "new") for _ in range(2)] == ["kept", "new"]
    assert (written, tape.origin) == (["other", "new"], "from yesterday")


def test_a_sealed_tape_gives_no_answer_twice_and_sends_nothing():
    tape = SealedTape(KEPT, "recorded", cases=[{"prompt": [1]}])
    assert tape.answer("", CALL, pytest.fail) == "kept"
    with pytest.raises(NotRun, match="the recording does not have"):
        tape.answer("", CALL, pytest.fail)
    assert (tape.misses, tape.drawn(pytest.fail)) == (1, [{"prompt": [1]}])


def test_tokens_are_read_together_by_their_texts_their_bytes_and_their_ids():
    class Letters(Text):
        can_encode = True

        def decode(self, tokens):
            return bytes(tokens).decode()

    steps = [TokenLogprob(letter, 0.0, [], letter.upper().encode()) for letter in "key"]
    exchange = Exchange("", {}, ChatResponse([Choice(logprobs=steps, token_ids=[*b"ids"])]))
    assert {"key", "KEY", "ids"} <= set(spelled_texts(exchange, Letters()))
    assert [*spelled_texts(ScheduleReplies([None, replace(REPLY, tokens=(*b"ids",))], True), Letters())] == ["ids"]
