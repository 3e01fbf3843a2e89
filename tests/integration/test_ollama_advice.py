"""Findings on the real Ollama name the line of the Modelfile that causes them, and their advice works as printed."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3

import converted
from helpers import result_of, results_of, session_of
from inferdiff.inputs import chats
from reproducing import require_readable, shell_exits
from serving import AS_THE_MODEL_IN_OLLAMA, GO_TEMPLATE, chat_file, ollama_server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
RUN = {"reference": "tiny:chat", "dtype": None, "diagnose": 0, "timeout": 200}
STAGES, GREEDY = "reply_is_right_at_each_stage", "temperature_zero_is_greedy"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("ollama"))


def lines_in(text):
    """The lines for a Modelfile, as a user copies them from the terminal."""
    return "".join(f"{line}\n" for line in re.findall(r'TEMPLATE """.*"""|(?<=`)PARAMETER repeat[^`]*', text))


def test_the_printed_workarounds_mend_a_plain_import(file):
    with ollama_server(file) as url:
        session = session_of(url, STAGES, GREEDY, "truncated[message]", **RUN)
        known = {result.known["id"]: result.known["workaround"] for result in session.summary.results}
        assert known.keys() == {"ollama-replaces-template", "ollama-default-penalty", "ollama-truncates-silently"}
        field, path = re.search(r'send (".*) to (/\S+)\.', known["ollama-truncates-silently"]).groups()
        body = {"model": "tiny", "messages": [chats.user("The ferry leaves. " * 900)], "options": {"num_predict": 1}}
        bodies = (body, body | json.loads(f"{{{field}}}"))
        assert [urllib3.request("POST", url + path, json=body).status for body in bodies] == [200, 400]
    with ollama_server(file, lines_in(session.text)) as url:
        results = results_of(url, STAGES, GREEDY, **RUN).values()
    assert [result.verdict for result in results] == ["pass", "pass"], [result.reason for result in results]


def test_mistakes_in_a_modelfile_are_no_known_issues(file):
    modelfile = f'TEMPLATE """{GO_TEMPLATE.replace("harbour", "harbor")}"""\nPARAMETER repeat_penalty 1.3\n'
    with ollama_server(file, modelfile) as url:
        session = session_of(url, STAGES, GREEDY, accept=["packaged"], **RUN)
    results = {result.check: result for result in session.summary.results}
    assert [(result.is_red, result.known) for result in results.values()] == [(True, {})] * 2
    assert "The TEMPLATE of the Modelfile differs" in results[STAGES].hint
    assert "The Modelfile sets repeat_penalty 1.3" in results[GREEDY].hint
    with ollama_server(file, modelfile + lines_in(session.text)) as url:
        assert {result.verdict for result in results_of(url, STAGES, GREEDY, **RUN).values()} == {"pass"}


def test_the_advice_on_a_penalty_is_the_models_own(file, tmp_path):
    chat_file(tmp_path)
    config = tmp_path / "chat/generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 1.5}))
    options, template = RUN | {"reference": str(config.parent)}, f'TEMPLATE """{GO_TEMPLATE}"""\n'
    with ollama_server(file, template) as url:
        printed = lines_in(session_of(url, GREEDY, **options).text)
    assert printed == "PARAMETER repeat_penalty 1.5\n"
    with ollama_server(file, template + printed) as url:
        assert result_of(url, GREEDY, **options).verdict == "pass"


def test_a_small_context_is_laid_to_its_parameter(file):
    with ollama_server(file, f"{AS_THE_MODEL_IN_OLLAMA}PARAMETER num_ctx 64\n") as url:
        session = session_of(url, STAGES, "truncated[message]", **RUN)
    results = {result.check: result for result in session.summary.results}
    assert (results[STAGES].kind, results[STAGES].known) == ("truncation", {})
    assert all("`PARAMETER num_ctx 64`. Raise that" in result.hint for result in results.values())
    assert "OLLAMA_CONTEXT_LENGTH" not in session.text


def test_the_command_to_reproduce_works_as_printed(file, tmp_path):
    converted.worker("ollama")
    options = RUN | {"reference": None, "engines": ["ollama"], "out": tmp_path}
    [printed] = re.findall("Reproduce: (.*)", session_of("tiny:chat", STAGES, **options).text)
    python, script = shlex.split(printed)
    assert (python, Path(script).suffix) == (sys.executable, ".py")
    require_readable(Path(script))
    assert "ollama serve" in Path(script).read_text()
    run = subprocess.run(printed, shell=True, capture_output=True, text=True)
    assert (run.returncode, "chat template" in run.stdout + run.stderr) == (1, True), run.stderr
    with ollama_server(file, AS_THE_MODEL_IN_OLLAMA, name="model") as url:
        shell_exits(0, printed, url)
    with ollama_server(file, AS_THE_MODEL_IN_OLLAMA, name="model") as url:
        assert subprocess.run([sys.executable, "-I", "-S", script, url], capture_output=True).returncode == 0
