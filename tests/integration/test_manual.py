"""The commands of the tutorial and the how-tos, on tiny models, and the links of every page."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import converted
from inferdiff.cli import main
from inferdiff.models.tiny import write_tiny
from records import ROOT, python
from serving import chat_server

DOCS = ROOT / "docs"
PAGES = [DOCS / "tutorial.md", *sorted((DOCS / "how-to").glob("*.md"))]
TUTORIALS_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORTER = {
    "check": "--minutes 0.001 --diagnose 0",
    "compare": "--minutes 0.001 --diagnose 0",
    "nightly": "--check cache_equals_no_cache[dynamic] --dtype float32 --engine transformers",
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def commands(page):
    """Each command's arguments, and the exit code that its comment states."""
    lines = (line.removeprefix("scripts/") for block in blocks(page, "sh") for line in block.splitlines())
    for line in (each for each in lines if each.startswith("inferdiff ")):
        yield shlex.split(line, comments=True)[1:], int(line.partition("# exits ")[2][:1] or 0)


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
    quantize(converted.gguf_of(model, tmp_path / "whole.gguf"), "Q4_K_M").rename(folder / "my-model-Q4_K_M.gguf")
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
def url(project):
    with chat_server(project / "my-model-Q4_K_M.gguf") as server:
        yield server.url


@pytest.mark.slow
@pytest.mark.usefixtures("project", "briefly")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_of_a_page_end_as_it_says(page, request, capfd):
    listed = [*commands(page)]
    assert listed
    for arguments, code in listed:
        given = [request.getfixturevalue("url") if each == "http://localhost:8000" else each for each in arguments]
        given += shlex.split(SHORTER.get(given[0], "")) if "--budget" not in given else []
        if TUTORIALS_MODEL in given:  # its stand-in lacks the tokenizer's fault
            given[given.index(TUTORIALS_MODEL)], code = "./my-model", 0
        assert main(given) == code, (arguments, *capfd.readouterr())
    for script, code in re.findall(r"(?m)^\.venv/bin/python (\S+) +# exits (\d)", page.read_text()):
        assert python(script).returncode == int(code)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *DOCS.rglob("*.md"), *ROOT.glob("examples/*/README.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = Path(page.parent, name) if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
