"""The commands of the tutorial and the how-tos, on tiny models."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import converted
from inferdiff.cli import main
from inferdiff.engines.server.process import free_port
from inferdiff.models.tiny import write_tiny
from inferdiff.models.tiny_chat import write_tiny_chat
from records import ROOT, python
from serving import chat_server

DOCS = ROOT / "docs"
CHAT_PAGE = DOCS / "how-to/act-on-a-chat-finding.md"
OTHER_PAGES = [DOCS / "tutorial.md", *sorted(set(DOCS.glob("how-to/*.md")) - {CHAT_PAGE})]
PORT = "8000"
TUTORIALS_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORTER = {
    "check": "--minutes 0.001 --diagnose 0",
    "compare": "--minutes 0.001 --diagnose 0",
    "nightly": "--check cache_equals_no_cache[dynamic] --dtype float32 --engine transformers",
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def commands(page):
    """Each command's words, and the exit code that its comment states."""
    for block in blocks(page, "sh"):
        for line in block.splitlines():
            stated = re.search(r"# exits (\d)", line)
            yield shlex.split(line.removeprefix("scripts/"), comments=True), int(stated[1]) if stated else 0


def shortened(arguments):
    """The arguments of inferdiff, with less to do. A budget needs its whole run to get a verdict."""
    if "--budget" in arguments:
        return arguments
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *shlex.split(SHORTER.get(arguments[0], "")), *arguments[end:]]


def with_the_pinned_server(arguments):
    """A launch command among the arguments starts the pinned llama-server, on one thread."""
    if "--" not in arguments:
        return arguments
    at = arguments.index("--") + 1
    program = converted.worker("llamacpp").with_name(arguments[at])
    return [*arguments[:at], str(program), "-t", "1", *arguments[at + 1 :]]


def follow(page, capfd, *, in_full=False):
    """Run a page's servers, inferdiff and the findings' scripts, and require the exit codes that the page states.

    Yields what each command printed, while its server still runs. What a page installs or converts
    comes from the fixtures, and test_bisect.py has the search among published releases.
    """
    port = str(free_port())
    with contextlib.ExitStack() as server:
        for words, code in commands(page):
            program, *arguments = (word.replace(PORT, port) for word in words)
            if program == "llama-server":
                server.close()
                _, file, _, _, *flags, _ = arguments  # -m FILE --port PORT FLAGS &
                server.enter_context(chat_server(file, *flags, port=port))
            elif program == "inferdiff" and "--good" not in arguments:
                if TUTORIALS_MODEL in arguments:  # its stand-in lacks the tokenizer's fault
                    arguments[arguments.index(TUTORIALS_MODEL)] = "./my-model"
                    code = 0
                arguments = with_the_pinned_server(arguments)
                actual = main(arguments if in_full else shortened(arguments))
                printed = "".join(capfd.readouterr())
                assert actual == code, (words, printed)
                yield printed
            elif program.endswith("python") and "/repro/" in arguments[0]:
                run = python(*arguments)
                assert run.returncode == code, (words, run.stdout, run.stderr)
                yield run.stdout


def write_rollouts(folder, file):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    torch.manual_seed(0)
    prompts = torch.randint(10, 100, (8, 6))
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 24, "eos_token_id": None, "output_logits": True}
    output = model.generate(prompts, **settings, return_dict_in_generate=True)
    tokens = output.sequences[:, 6:]
    logprobs = torch.stack(output.logits, 1).float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    rows = zip(prompts.tolist(), tokens.tolist(), logprobs.tolist(), strict=True)
    names = json.loads(blocks(DOCS / "how-to/match-rollouts.md", "json")[0])
    file.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))


@pytest.fixture
def project(tmp_path, monkeypatch, quantize):
    """The files that the manual supposes its reader to have."""
    write_tiny("bpe", 0, model := (folder := tmp_path / "project") / "my-model")
    quantize(converted.gguf_of(model, folder / "my-model.gguf"), "Q4_K_M").rename(folder / "my-model-Q4_K_M.gguf")
    shutil.copytree(DOCS / "reference", folder / "my-texts")
    write_rollouts(model, folder / "rollouts.jsonl")
    (other := tmp_path / "new-env/bin/python").parent.mkdir(parents=True)
    other.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    other.chmod(0o755)

    own_engine = DOCS / "how-to/test-your-own-engine.md"
    shutil.copytree(ROOT / "examples/numpy-llama/src/numpy_llama", (site := tmp_path / "site") / "numpy_llama")
    (site / "my_adapter.py").write_text(blocks(own_engine, "python")[0])
    (info := site / "my_adapter-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_adapter\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[inferdiff.engines]\nmy-engine = my_adapter:MyEngine\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def chat_project(tmp_path, monkeypatch):
    """A chat model, and a GGUF file of it that has lost the end token with the id 0."""
    model = tmp_path / "my-model"
    write_tiny_chat(model)
    converted.gguf_of(model, tmp_path / "my-model.gguf")
    settings_file = model / "generation_config.json"
    settings = json.loads(settings_file.read_text())
    settings["eos_token_id"].append(0)
    settings_file.write_text(json.dumps(settings))
    (tmp_path / "known-issues.toml").write_text(blocks(CHAT_PAGE, "toml")[0])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.usefixtures("project", "briefly")
@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.stem)
def test_the_commands_of_a_page_end_as_it_says(page, capfd):
    assert list(follow(page, capfd))


@pytest.mark.slow
def test_a_chat_finding_is_reproduced_mended_and_accepted_as_the_page_shows(chat_project, capfd):
    steps = follow(CHAT_PAGE, capfd, in_full=True)
    with contextlib.closing(steps):
        found = next(steps)
        assert "2 findings" in found
        [script] = chat_project.glob("reports/latest/repro/end_tokens_*.py")
        assert re.search(r"(?m)^# Wrong: .*", script.read_text())[0] in CHAT_PAGE.read_text()
        curl = re.search(r"(?m)^# Request: (.*)", script.read_text())[1]
        reply = subprocess.run(curl, shell=True, cwd=script.parent, capture_output=True, check=True).stdout
        assert json.loads(reply)["usage"]["completion_tokens"] > 1
        *_, mended, accepted = steps
    assert "2 fixed" in mended
    assert "our-own-template" in accepted
