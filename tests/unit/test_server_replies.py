"""The replies of vLLM and SGLang, written after the fields of their protocols. Neither server runs here."""

import json
import math

import pytest
import urllib3

from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.responses import ChatResponse
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects import DIALECTS
from inferdiff.engines.server.overlap import overlapped
from inferdiff.engines.server.replies import Completion, Timing, read_response
from inferdiff.engines.server.token_replies import read_completion
from inferdiff.engines.server.transport import HttpReply

USAGE = {"prompt_tokens": 40, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 32}}


def of_vllm(token, other, finish=None):
    top = {f"token_id:{other}": -2.5, f"token_id:{token}": -0.5}
    scores = {"text_offset": [0], "tokens": [f"token_id:{token}"], "token_logprobs": [-0.5], "top_logprobs": [top]}
    return {"index": 0, "text": "é", "logprobs": scores, "finish_reason": finish, "token_ids": [token]}


def of_sglang(**more):
    scores = {"tokens": ["a", "b"], "token_logprobs": [-0.5, -1.0], "top_logprobs": [{"a": -0.5}, {"b": -1.0}]}
    return {"choices": [{"index": 0, "text": "ab", "logprobs": scores, "finish_reason": "length"} | more]}


def whole(reply):
    answer = HttpReply(200, urllib3.HTTPHeaderDict(), [(1.0, json.dumps(reply).encode())], 0.0)
    return read_completion(Client("http://127.0.0.1", 1), answer, streamed=False)


def streamed(*events):
    """In pieces of one byte."""
    data = "".join(f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n: ping\n\n" for each in events)
    pieces = [(float(at), bytes([byte])) for at, byte in enumerate(f"{data}data: [DONE]\n\n".encode())]
    answer = HttpReply(200, urllib3.HTTPHeaderDict({"content-type": "text/event-stream; charset=utf-8"}), pieces, 0.0)
    return read_completion(Client("http://127.0.0.1", 1), answer, streamed=True)


def test_a_stream_of_vllm():
    parts = ([of_vllm(7, 8)], [of_vllm(9, 3, "length")])
    found = streamed(*({"choices": each, "usage": None} for each in parts), {"choices": [], "usage": USAGE})
    assert [(step.token, step.top) for step in found.choice.logprobs] == [
        (7, [(7, -0.5), (8, -2.5)]),
        (9, [(9, -0.5), (3, -2.5)]),
    ]
    assert (found.choice.content, found.cached_tokens, found.response.prompt_tokens, len(found.timing.arrivals)) == (
        "éé",
        32,
        40,
        2,
    )


def test_sglang_gives_the_ids_of_the_chosen_tokens_alone():
    found = whole(of_sglang(token_ids=[7, 9]) | {"usage": USAGE | {"prompt_tokens_details": None}})
    assert [(step.token, step.logprob, step.top) for step in found.choice.logprobs] == [(7, -0.5, []), (9, -1.0, [])]
    assert found.cached_tokens is None
    with pytest.raises(NotRun, match="by their text alone"):
        whole(of_sglang())
    with pytest.raises(Crash, match=r"cut off \(abort\)"):
        whole(of_sglang(token_ids=[7, 9], finish_reason="abort"))


@pytest.mark.parametrize(
    ("code", "words", "ending"),
    [(400, "no good", NotRun), (503, "The queue is full", NotRun), (503, "no good", Crash), (500, "no good", Crash)],
)
def test_an_error_within_a_stream(code, words, ending):
    with pytest.raises(ending, match=words):
        streamed({"choices": [of_vllm(7, 8)]}, {"error": {"message": words, "code": code}})


def test_streams_overlap_only_if_their_tokens_interleave():
    def arriving(*times):
        return Completion(ChatResponse(), [], Timing(0.0, times[-1], arrivals=list(times)))

    assert overlapped([arriving(1, 3, 5, 7), arriving(2, 4, 6, 8)])
    assert not overlapped([arriving(1, 2, 3, 5), arriving(4, 6, 7, 8)])
    assert not overlapped([arriving(5, 5, 5, 5), arriving(5, 5, 5, 5)])


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        ({"message": "litellm.BadRequestError: no such field", "code": "400"}, NotRun),
        ({"message": "Input validation error: `inputs` is empty", "http_status_code": 422}, NotRun),
        ({"message": "Request failed during generation: Server error", "http_status_code": 422}, Crash),
    ],
    ids=["LiteLLM refuses", "TGI refuses", "TGI fails"],
)
def test_the_status_within_a_stream_has_several_spellings(error, ending):
    with pytest.raises(ending):
        streamed({"error": error})


def sent_as(text, content_type):
    return HttpReply(200, urllib3.HTTPHeaderDict({"content-type": content_type}), [(1.0, text.encode())], 0.0)


def of_chat(text, kind="vLLM", content_type="text/event-stream"):
    client = Client("http://127.0.0.1", 1)
    return read_response(client, DIALECTS[kind], sent_as(text, content_type), streamed=True).choice


CHUNKS = [json.dumps({"choices": [choice]}) for choice in (of_vllm(7, 8), of_vllm(9, 3, "length"))]
EVENTS = "".join(f"data: {chunk}\n\n" for chunk in CHUNKS)


@pytest.mark.parametrize(
    ("text", "content_type", "kind"),
    [
        (EVENTS, "application/json", "unreadable"),
        (f"data: ping\n\n{EVENTS}", "text/event-stream", "unreadable"),
        (EVENTS.rstrip(), "text/event-stream", "cut"),
        ("\n".join(CHUNKS), "application/x-ndjson", "unreadable"),
    ],
    ids=["undeclared events", "an event that is no JSON", "no last line break", "lines of JSON"],
)
def test_only_a_reply_on_token_ids_must_be_framed_as_declared(text, content_type, kind):
    assert [step.token for step in of_chat(text, content_type=content_type).logprobs] == [7, 9]
    with pytest.raises(Crash) as crash:
        read_completion(Client("http://127.0.0.1", 1), sent_as(text, content_type), streamed=True)
    assert crash.value.kind == f"crash:{kind}"


def test_ollamas_lines_of_json_are_joined():
    lines = [{"response": "a", "done": False}, {"response": "b", "done": True, "done_reason": "stop"}]
    choice = of_chat("".join(f"{json.dumps(line)}\n" for line in lines), "Ollama", "application/x-ndjson")
    assert (choice.content, choice.finish) == ("ab", "stop")


def test_a_chat_stream_that_ends_within_an_event_is_cut_off():
    with pytest.raises(Crash, match="cut off"):
        of_chat(EVENTS[:-10])


@pytest.mark.parametrize("score", ["null", "NaN", "-Infinity"])
def test_a_score_that_is_not_finite_reaches_the_judge(score):
    step = of_chat(EVENTS.replace("[-0.5]", f"[{score}]")).logprobs[0]
    assert not math.isfinite(step.logprob)


def test_an_empty_list_may_come_as_an_empty_object():
    assert of_chat(EVENTS + 'data: {"choices": {}}\n\n').content == "éé"


@pytest.mark.parametrize(
    "choice",
    [
        {"delta": {"content": "a"}, "logprobs": []},
        {"delta": {"content": "a"}, "message": {}},
        {"delta": {"content": "a", "reasoning": [], "tool_calls": [{"function": {"arguments": {}}}]}},
        {"delta": {"content": []}, "text": "a"},
        {"delta": [], "text": "a"},
        {"text": "a", "logprobs": {"tokens": [7], "token_logprobs": []}},
    ],
    ids=json.dumps,
)
def test_a_field_that_holds_nothing_is_no_crash(choice):
    chunk = {"choices": [choice | {"finish_reason": "stop"}], "usage": []}
    assert of_chat(f"data: {json.dumps(chunk)}\n\n").content == "a"


def test_a_token_may_be_named_like_a_field():
    scores = {"tokens": ["content"], "token_logprobs": [0], "top_logprobs": [{"content": 0}]}
    chunk = {"choices": [{"text": "content", "logprobs": scores, "finish_reason": "stop"}]}
    assert of_chat(f"data: {json.dumps(chunk)}\n\n").logprobs[0].top == [("content", 0.0)]


def test_one_document_of_an_unknown_content_type_is_no_stream():
    reply = sent_as(CHUNKS[-1], "application/octet-stream")
    with pytest.raises(NotRun, match="did not stream"):
        read_completion(Client("http://127.0.0.1", 1), reply, streamed=True)
