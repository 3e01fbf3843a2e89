"""Engines of other packages: the example in examples/, installed for real, and adapters with mistakes in them."""

import os
import re
import shutil
import sys
import tomllib

import pytest

from helpers import in_the_order_of, result_of, results_of, verdicts
from inferdiff.cli import doctor, main
from inferdiff.core.errors import UsageError
from inferdiff.engines import registry
from inferdiff.settings.known import read_issues
from records import ROOT, python, refusal, stored
from reproducing import replay_command_of, shell_exits

EXAMPLE = "from numpy_llama.adapter import *\n\nclass Mine(NumpyLlama):\n"
ISSUE = """format = 1
[[issue]]
id = "leak"
engine = "{engine}"
versions = "<2"
checks = ["padded_*"]
cause = "Tokens attend to padding."
"""
GREEDY = "prompts_match_the_reference"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The folder that pip built and installed the example into."""
    root = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "examples/numpy-llama", root / "source")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
    run = python("-m", "pip", "install", *offline, "--target", root / "site", source)
    assert run.returncode == 0, run.stderr
    return root / "site"


@pytest.fixture
def install(example, tmp_path, monkeypatch):
    """Puts the example on the workers' path, and further adapters beside it, each as an installed package."""
    site = tmp_path / "site"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(example), str(site)]), prepend=os.pathsep)

    def add(code, name="mine", package="my_adapter", target="Mine"):
        (info := site / f"{package}-2.5.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 2.5\n")
        (info / "entry_points.txt").write_text(f"[inferdiff.engines]\n{name} = {package}:{target}\n")
        (site / f"{package}.py").write_text(code)
        return info

    return add


def test_the_example_passes_every_check_that_it_has(install, tmp_path):
    assert main(["check", "tiny:llama", "--engine", "numpy-llama", "--device", "cpu", "--out", str(tmp_path)]) == 0
    results = stored(tmp_path)
    assert {result["check"] for result in results if result["verdict"] == "pass"} == {
        GREEDY,
        "padded_batch_equals_alone",
        "chunked_prefill_equals_whole",
        "pooled_scores_have_no_bias",
        *(f"long_{each}_matches_the_reference" for each in ("context", "output")),
        *(f"{each}_equals_eager[default]" for each in ("prefill", "decoding", "padding")),
    }
    assert [result["check"] for result in results if result["verdict"] != "pass"] == ["rope_switch"]
    assert results[-1]["run"]["environment"]["numpy-llama"] == "1.0.0"
    assert "numpy_llama" not in sys.modules


def test_a_fault_in_the_example_diverges_and_replays_until_it_is_fixed(example, tmp_path):
    site = shutil.copytree(example, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    engine = site / "numpy_llama/engine.py"
    right = engine.read_text()
    engine.write_text(right.replace(" & cache.real[:, None, :]", " & (cache.real[:, None, :] | True)"))
    wrapper = tmp_path / "python"  # the only interpreter that has the adapter
    wrapper.write_text(f'#!/bin/sh\nPYTHONDONTWRITEBYTECODE=1 PYTHONPATH="{site}" exec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    issues = tmp_path / "issues.toml"
    issues.write_text(ISSUE.format(engine="numpy-llama"))
    options = {"engines": ["numpy-llama"], "python": str(wrapper), "known_issues": [issues], "out": tmp_path / "out"}
    results = results_of("tiny:llama", GREEDY, "padded_batch", **options, diagnose=120)
    assert verdicts(results) == {GREEDY: "pass", "padded_batch_equals_alone": "diverged"}
    finding = results["padded_batch_equals_alone"]
    assert (finding.known["id"], len(finding.input["prompts"])) == ("leak", 2)
    assert "needs a batch with padding" in finding.diagnosis["needs"]
    script = tmp_path / "out" / finding.repro
    assert "its engine is driven through an adapter" in script.read_text()
    command = replay_command_of(finding, tmp_path)
    shell_exits(1, command, has_inferdiff=True)
    engine.write_text(right)
    shell_exits(0, command, has_inferdiff=True)


def test_compare_holds_an_adapter_against_the_original(install, tiny_folder):
    original, changed = tiny_folder(name="original"), tiny_folder(name="changed", rms_norm_eps=1e-3)
    results = results_of(changed, "metadata", GREEDY, engines=["numpy-llama"], reference=str(original), diagnose=0)
    assert list(verdicts(results).values()) == ["diverged", "diverged"]


def test_the_manuals_adapter_passes_no_check_of_a_path_that_it_lacks(install):
    manual = (ROOT / "docs/how-to/test-your-own-engine.md").read_text()
    code, table = (re.search(rf"(?s)```{language}\n(.*?)```", manual)[1] for language in ("python", "toml"))
    [(name, value)] = tomllib.loads(table)["project"]["entry-points"]["inferdiff.engines"].items()
    install(code, name, *value.split(":"))
    results = results_of("tiny:llama", engines=[name], profile="sweep")
    assert verdicts(results) == {
        GREEDY: "pass",
        "pooled_scores_have_no_bias": "pass",
        **{f"long_{each}_matches_the_reference": "not-run" for each in ("context", "output")},
        "decoding_equals_eager[default]": "pass",
        "prefill_equals_eager[default]": "not-run",
    }
    assert results["prefill_equals_eager[default]"].reason == "the adapter my-engine has no method logits"


def test_each_mistake_of_a_method_costs_its_own_checks(install):
    install(
        EXAMPLE
        + """
    def generate(self, prompt, new_tokens, end_tokens):
        [(tokens, logits)] = self.model.generate([prompt], new_tokens, end_tokens)
        return Output(tokens, logits=logits)
    def generate_batch(self, prompts, new_tokens, end_tokens):
        return super().generate_batch(prompts, new_tokens, end_tokens)[1:]
    def generate_in_chunks(self, prompt, new_tokens, end_tokens, chunk):
        raise NotImplementedError("chunks come later")
    def logits(self, tokens):
        return super().logits(tokens)[-1]
"""
    )
    results = results_of("tiny:llama", GREEDY, "padded", "prefill", engines=["mine"], profile="sweep", diagnose=0)
    assert list(verdicts(results).values()) == ["pass", "crashed", "crashed", "not-run"]
    batch, chunks, logits = in_the_order_of(("padded", "chunked", "equals_eager"), results, "reason")
    assert batch == "The adapter mine breaks its contract: its generate_batch returned a list of 2 for 3 prompts."
    assert "chunks come later" in chunks
    assert "its logits returned logits of shape (128,) in place of (31, 128)" in logits


@pytest.mark.parametrize(
    ("body", "verdict", "reason"),
    [
        ("def generate(self, *given): return [1, 2]", "crashed", "generate returned a value of type list in place of"),
        ("def generate(self, *given): return {}[0]", "crashed", "raised KeyError"),
        ("def generate(self, *given): __import__('os').abort()", "crashed", "died of SIGABRT"),
        ("def generate(self, p, n, e): return super().generate(p, 3, [])", "diverged", "Asked for 10 tokens"),
        ("def __init__(self, *given): raise OSError('no library')", "crashed", "Loading the model raised OSError"),
        ("cache_dtype = 'int3'", "crashed", "its cache_dtype is 'int3'"),
        ("devices = ('cuda',)", "not-run", "runs only on cuda"),
    ],
)
def test_a_faulty_adapter_gets_a_result_that_says_why(install, body, verdict, reason):
    install(f"{EXAMPLE}    {body}\n")
    result = result_of("tiny:llama", GREEDY, engines=["mine"], profile="sweep", diagnose=0)
    assert result.verdict == verdict
    assert reason in result.reason


@pytest.mark.parametrize(("declared", "verdict"), [(None, "diverged"), ("float16", "pass")])
def test_a_narrow_cache_must_be_declared(install, declared, verdict):
    narrow = """
from numpy_llama.engine import Cache
extend = Cache.extend
Cache.extend = lambda self, layer, *states: extend(self, layer, *(s.astype("f2").astype("f4") for s in states))
"""
    install(f"{EXAMPLE}    cache_dtype = {declared!r}\n{narrow}")
    assert result_of("tiny:llama", GREEDY, engines=["mine"], profile="sweep", diagnose=0).verdict == verdict


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import no_such_engine", "my_adapter cannot be used: importing my_adapter:Mine raised ModuleNotFoundError"),
        ("from inferdiff.adapter import Later", "It may need a newer inferdiff"),
        ("raise SystemExit('no licence')", "importing its adapter ended the process (no licence)"),
        ("Mine = print", "is not a subclass of inferdiff.adapter.Adapter"),
        (f"{EXAMPLE}    contract = 2", "written for contract 2, and this inferdiff knows up to 1. Upgrade"),
        (f"{EXAMPLE}    contract = None", "must state `contract = 1`"),
        (f"{EXAMPLE}    dtypes = 'float32'", "its dtypes must be a tuple"),
        (f"{EXAMPLE}    generate = Adapter.generate", "it has no method generate"),
        (f"{EXAMPLE}    def generate(self, prompt): ...", "must take (self, prompt, new_tokens, end_tokens)"),
    ],
)
def test_a_broken_adapter_is_refused_with_its_mistake(install, code, message):
    install(code)
    with pytest.raises(UsageError, match=re.escape(message)):
        registry.require(["mine"])


def test_broken_and_clashing_adapters_cost_only_themselves(install, capsys, tmp_path, monkeypatch):
    for slow in ("_try_engine", "_try_kernels"):
        monkeypatch.setattr(doctor, slow, lambda *_: None)
    install("import os; os.abort()", "fatal", "fatal")
    install(f"{EXAMPLE}    pass", "twice", "one")
    install(f"{EXAMPLE}    pass", "Twice", "other")
    install("import os; os.abort()", "transformers", "usurper")
    (install("", "damaged", "damaged") / "entry_points.txt").write_text("[inferdiff.engines]\nno equals sign\n")
    assert main(["doctor"]) == 0
    listed = capsys.readouterr().out
    assert "numpy-llama   1.0.0 from the package numpy-llama" in listed
    assert "  numpy-llama: runs (float32)" in listed
    assert "The engine fatal cannot be used: importing its adapter ended the process (SIGABRT)" in listed
    assert "The packages one and other each add an engine named twice" in listed
    assert "The adapter of the package usurper is ignored" in listed
    said = refusal(capsys, "check", "tiny:llama", "--engine", "numpy-lama", "--out", tmp_path / "out")
    assert "Did you mean numpy-llama? The engines are transformers, ctranslate2, " in said


def test_built_in_engines_start_no_search_for_adapters(monkeypatch):
    monkeypatch.setattr(registry, "Worker", None)
    registry.require(["transformers", "llamacpp"])
    with pytest.raises(TypeError):
        registry.require(["another"])


@pytest.mark.parametrize(("engine", "read"), [("not-installed", True), ("transformer", False), ("Mine", False)])
def test_a_known_issue_may_name_any_engine_but_a_misspelt_one(engine, read, tmp_path):
    path = tmp_path / "issues.toml"
    path.write_text(
        f'format = 1\n[[issue]]\nid = "a"\nengine = "{engine}"\nversions = "*"\nchecks = ["*"]\ncause = "c"'
    )
    if read:
        assert read_issues([path])[0].engine == engine
    else:
        with pytest.raises(UsageError, match="its engine is one of transformers, "):
            read_issues([path])
