"""A server's script reads each field of a reply, whole or streamed, and tells right from wrong."""

import http.server
import json
import re
import threading
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from inferdiff.core.errors import Crash, Finding
from inferdiff.diagnose.reproduce import rendering
from inferdiff.engines.scripts import Assertion, NeedsInferdiff
from inferdiff.engines.server.programs import read_command
from records import a_result
from reproducing import command_of, script_of, shell_exits

HOSTILE = "'; touch planted #\n$(touch planted)\"\\"
LISTED = [{"token": "token_id:7", "logprob": -0.5}, {"id": 9, "token": "b", "logprob": -1.0}]
USAGE = {"prompt_tokens": 11, "completion_tokens": 2, "total_tokens": 13}
CALL = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": '{"a": 1}'}}
MESSAGE = {"role": "assistant", "content": HOSTILE, "reasoning_content": "hm", "tool_calls": [CALL]}
OF_THE_PROMPT = {"prompt_token_ids": [1, 2], "prompt_text": "Hi"}
CHOICE = {"index": 0, "finish_reason": "stop", "token_ids": [7, 9], "logprobs": {"content": LISTED}}
WHOLE = {"choices": [CHOICE | {"message": MESSAGE}], "usage": USAGE, **OF_THE_PROMPT}
FIRST_PART = CALL | {"index": 0, "function": {"name": "find", "arguments": '{"a"'}}
DELTAS = [
    {"role": "assistant", "reasoning_content": "hm", "content": HOSTILE[:5], "tool_calls": [FIRST_PART]},
    {"content": HOSTILE[5:], "tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
]
CHUNKS = [
    {"choices": [{"index": 0, "delta": DELTAS[0]}], **OF_THE_PROMPT},
    {"choices": [CHOICE | {"delta": DELTAS[1]}]},
    {"choices": [], "usage": USAGE},
]
FIELDS = {
    "content": HOSTILE,
    "reasoning": "hm",
    "role": "assistant",
    "finish": "stop",
    "names": [7, 9],
    "tokens": [7, 9],
    "indexes": [0],
    "calls": [["find", '{"a": 1}']],
    "call_id": ["call_1"],
    "call_type": ["function"],
    "call_index": [0],
    "prompt_ids": [1, 2],
    "prompt_text": "Hi",
    "prompt_tokens": 11,
    "new_tokens": 2,
    "total_tokens": 13,
}


class Canned(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.authorization = self.headers["Authorization"]
        self.send_response(body.get("status", 200))
        self.end_headers()
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"
        self.wfile.write(body.get("answer", events if body.get("stream") else json.dumps(WHOLE)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Canned) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        running.url = f"http://127.0.0.1:{running.server_port}"
        yield running
        running.shutdown()


def result_with(url, body, *, finding=None, **probe):
    finding = finding or Finding("stop", "Something is wrong.")
    finding.details["probe"] = {"path": "/v1/chat/completions", "body": {"messages": []} | body, **probe}
    plugin = SimpleNamespace(served=SimpleNamespace(root=url, model="model"))
    script, loaded = rendering.script_for("server"), SimpleNamespace(plugin=plugin)
    steps = script.own_steps(loaded, finding)
    facts = {"steps": asdict(steps), "engine": script.facts(loaded, finding, steps), "model": None}
    details = {rendering.KEY: facts | {"version": rendering.VERSION}}
    return a_result(engine="server", verdict=finding.verdict, kind=finding.kind, details=details)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("field", FIELDS)
def test_each_field_is_read(field, stream, server, tmp_path):
    for code, verdict in ((1, {"wrong": FIELDS[field]}), (0, {"right": [FIELDS[field]]})):
        result = result_with(server.url, {"stream": stream}, field=field, **verdict)
        assert "Traceback" not in shell_exits(code, command_of(result, tmp_path))


@pytest.mark.parametrize(
    ("code", "body", "probe"),
    [
        (1, {}, {"field": "prompt_tokens", "least": 12}),
        (0, {}, {"field": "prompt_tokens", "least": 11}),
        (0, {"status": 400}, {"field": "prompt_tokens", "least": 12}),
        (2, {"status": 503}, {"field": "prompt_tokens", "least": 12}),
        (1, {}, {"field": "names", "starts": [7, 9]}),
        (0, {}, {"field": "names", "starts": [7, 8]}),
        (2, {}, {"field": "names", "starts": [6, 9]}),
        (1, {}, {"keys": ["usage", "total_tokens"], "right": [12]}),
        (1, {}, {"field": "finish", "right": ["length"], "given": {"names": [7, 9]}}),
        (2, {}, {"field": "finish", "right": ["length"], "given": {"names": [7]}}),
        (2, {"status": 400}, {"field": "finish", "right": ["length"]}),
    ],
)
def test_each_way_to_tell(code, body, probe, server, tmp_path):
    shell_exits(code, command_of(result_with(server.url, body, **probe), tmp_path))


@pytest.mark.parametrize(
    ("kind", "body", "code"),
    [
        ("crash:HTTP500", {"status": 500}, 1),
        ("crash:HTTP500", {"status": 200}, 0),
        ("crash:HTTP500", {"status": 401}, 2),
        ("crash:HTTP500", {"status": 502}, 2),
        ("crash:HTTP502", {"status": 502}, 1),
        ("crash:HTTP500", {"answer": '{"error": {"message": "no room"}}'}, 1),
        ("crash:HTTP500", {"answer": 'data: {"object": "error", "message": "no room"}\n\n'}, 1),
        ("crash:HTTP500", {"answer": json.dumps(WHOLE | {"error": None, "prompt_text": '{"error": "x"}'})}, 0),
    ],
)
def test_a_crash_is_told_from_a_refusal(kind, body, code, server, tmp_path):
    result = result_with(server.url, body, finding=Crash(kind, "It fails."))
    shell_exits(code, command_of(result, tmp_path))


@pytest.mark.parametrize("cause", ["empty", "cut", "unreadable", "refused", "HTTP400"])
def test_a_crash_that_no_status_shows_gets_no_standalone_script(cause, server):
    with pytest.raises(NeedsInferdiff):
        result_with(server.url, {}, finding=Crash(f"crash:{cause}", "It fails."))


@pytest.mark.parametrize(
    ("right", "words"),
    [
        (["stop"], 'be "stop".'),
        (["stop", "length"], 'be one of ["stop", "length"].'),
        (["x" * 99], '.json has under "right".'),
    ],
)
def test_the_head_names_the_wrong_field_and_its_right_value(right, words, server, tmp_path):
    script = script_of(result_with(server.url, {}, field="finish", right=right), tmp_path)
    [line] = re.findall("# Wrong: +(.*)", script.read_text())
    assert line.startswith("choices[0].finish_reason. It should ")
    assert line.endswith(words)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("lists_top_ids", [False, True], ids=["chosen", "likeliest"])
@pytest.mark.parametrize(("logprob", "code"), [(-1.0, 0), (-1.2, 1)])
def test_the_scores_of_a_completion_are_read(logprob, code, lists_top_ids, stream, server, tmp_path):
    def choice(scores):
        names = {f"token_id:{token}": score for token, score in scores.items()}
        top = [{name: score} for name, score in names.items()]
        logprobs = {"tokens": [*names], "token_logprobs": [*names.values()], "top_logprobs": top}
        return json.dumps({"choices": [{"index": 0, "token_ids": [*scores], "logprobs": logprobs}]})

    events = f"data: {choice({7: -0.5})}\n\ndata: {choice({9: logprob})}\n\ndata: [DONE]\n\n"
    body = {"stream": stream, "answer": events if stream else choice({7: -0.5, 9: logprob})}
    result = result_with(server.url, body)
    expected = {"before": [7], "logprobs": [[9, -1.0]], "tolerance": 0.1}
    expected |= {"lists_content": False, "lists_top_ids": lists_top_ids}
    result.details[rendering.KEY]["steps"]["assertion"] = asdict(Assertion("listed_scores", expected))
    assert "Traceback" not in shell_exits(code, command_of(result, tmp_path))


def test_the_key_comes_from_its_variable_and_is_written_nowhere(server, tmp_path, monkeypatch):
    monkeypatch.setenv("INFERDIFF_API_KEY", " sk-secret\n")
    command = command_of(result_with(server.url, {"status": 401}, field="finish", wrong="stop"), tmp_path)
    output = shell_exits(2, command)
    assert server.authorization == "Bearer sk-secret"
    assert "sk-secret" not in output + "".join(file.read_text() for file in tmp_path.glob("repro/*"))


def test_the_launch_command_stays_a_comment(server, tmp_path):
    _, launch = read_command(["THREADS=2 4", "llama-server", "--name", HOSTILE])
    finding = Finding("stop", "Something is wrong.")
    finding.details["launched"] = str(launch)
    result = result_with(server.url, {}, finding=finding, field="finish", wrong="stop")
    command = command_of(result, tmp_path)
    script = tmp_path / result.repro
    [line] = [line for line in script.read_text().splitlines() if "touch planted" in line]
    assert line.startswith("# Launch:  THREADS='2 4' llama-server --name '")
    shell_exits(1, command, server.url)
