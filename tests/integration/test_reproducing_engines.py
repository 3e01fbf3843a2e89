"""The scripts of findings in other engines, in tokenizers and in Outlines: red with the fault, and green without."""

import copy
from importlib import metadata

import ctranslate2
import pytest
import transformers
from outlines.backends import outlines_core

import converted
import faults
from helpers import result_of, results_of
from reproducing import exits, script_of

PROMPTS = "prompts_match_the_reference"
QUICK = {"diagnose": 0}
IN_THE_MASK = """
import torch
from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor as Mask
real = Mask._bias_logits_torch
def faulty(self, rows, scores):
    before, after = scores.clone(), real(self, rows, scores)
    return {}
Mask._bias_logits_torch = faulty
"""
BEST_IS_BANNED = "after.masked_fill((after.isfinite().sum(1, True) > 1) & (after == after.amax(1, True)), -torch.inf)"
WRONGLY_COMPILED = """
from outlines.backends import outlines_core as backend
real = backend.Index
backend.Index = lambda pattern, words: real(pattern.replace("late", "soon"), words)
"""
ON_A_STATIC_PROMPT = """
import os, ctranslate2
real = ctranslate2.Generator.generate_batch
def faulty(*arguments, **options):
    return os.abort() if options.get("static_prompt") else real(*arguments, **options)
ctranslate2.Generator.generate_batch = faulty
"""


@pytest.mark.skipif(ctranslate2.__version__ != "4.9.4", reason="a fault of one release")
def test_ctranslate2_against_transformers(tmp_path):
    script = script_of(result_of("tiny:mistral", PROMPTS, engines=["ctranslate2"], **QUICK), tmp_path)
    exits(1, script)
    exits(0, script, "tiny:llama")


def test_a_wrongly_converted_ctranslate2_folder(tiny_folder, tmp_path):
    original = tiny_folder()
    wrong = converted.ctranslate2_of(original, tmp_path / "wrong", "int8", rotary_base=lambda base: base / 500)
    right = converted.ctranslate2_of(original, tmp_path / "right", "int8")
    for result in results_of(wrong, "metadata", PROMPTS, reference=str(original), **QUICK).values():
        script = script_of(result, tmp_path)
        assert "import transformers" not in script.read_text()
        exits(1, script)
        exits(0, script, right)
        exits(2, script, tmp_path / "missing")


def test_a_death_or_a_hang_of_the_engine(tiny_folder, tmp_path, python_with):
    folder, faulty = converted.ctranslate2_of(tiny_folder(), tmp_path / "ct2"), python_with(ON_A_STATIC_PROMPT)
    death = result_of(folder, "reused_prefix", python=faulty, **QUICK)
    script = script_of(death, tmp_path)
    assert death.details["python"] == faulty
    no_torch = "import sys\nsys.modules['torch'] = sys.modules['transformers'] = None\n"  # it starts sooner
    exits(1, script, python=python_with(no_torch + ON_A_STATIC_PROMPT))
    exits(0, script, python=python_with(no_torch))
    exits(2, script, tmp_path / "missing", python=python_with(no_torch))

    hang = copy.deepcopy(death)
    hang.kind, hang.run["timeout"] = "crash:timeout", 0.5
    hanging = python_with(no_torch + ON_A_STATIC_PROMPT.replace("os.abort()", "__import__('time').sleep(60)"))
    exits(1, script_of(hang, tmp_path), python=hanging)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        faults.reused_prefix_is_one_token_too_long,
        faults.tokenizer_lacks_its_last_merges,
        faults.tokenizer_adds_an_end_token,
    ],
    ids=lambda fault: fault.name,
)
def test_llama_cpp_alone(fault, tmp_path):
    (scratch := tmp_path / "staged").mkdir()
    options = {"model": fault.model} | fault.options | fault.stage(scratch, False)
    result = result_of(
        options.pop("model"), *fault.checks, dtype=None if "reference" in options else "float32", **options | QUICK
    )
    script = script_of(result, tmp_path)
    exits(1, script, python=result.details["python"])
    fault.stage(scratch, True)
    exits(0, script, python=result.details["python"])


@pytest.mark.slow
def test_a_wrongly_converted_gguf_file(tiny_folder, tmp_path, llama_python):
    original = tiny_folder("bpe")
    (original / "chat_template.jinja").write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}!{% endfor %}")
    changes = {
        "llama.rope.freq_base": 5000.0,
        "tokenizer.chat_template": lambda text: text.replace("!", "?"),
        "tokenizer.ggml.tokens": lambda pieces: ["xyzzy" if piece == "e" else piece for piece in pieces],
    }
    wrong = converted.gguf_of(original, tmp_path / "wrong.gguf", metadata=changes)
    right = converted.gguf_of(original, tmp_path / "right.gguf")
    checks = "metadata", "chat", "streamed_text", "decoded_text", "continued_conversation"
    results = results_of(wrong, *checks, reference=str(original), dtype=None, **QUICK)
    assert len(results) == len(checks)
    for result in results.values():
        script = script_of(result, tmp_path)
        exits(1, script, python=result.details.get("python"))
        exits(0, script, right, python=result.details.get("python"))


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="a fault of one release")
def test_auto_tokenizer(tmp_path):
    without_weights = converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model")
    script = script_of(result_of(without_weights, "auto_tokenizer_matches"), tmp_path)
    exits(1, script)
    exits(0, script, "openai-community/gpt2")


def test_ctransformers(tiny_folder, tmp_path):
    original = tiny_folder("bpe")
    file = converted.ggml_of(original, tmp_path / "old.bin")
    results = results_of(
        file, "ids_match[code]", "ids_match[text]", "_text_matches", reference=str(original), dtype=None
    )
    assert [result.kind for result in results.values()] == ["ids", "crash:overflow", "text", "text"]
    repaired = f"""
import ctransformers, tokenizers
own = tokenizers.Tokenizer.from_file({str(original / "tokenizer.json")!r})
ctransformers.LLM.tokenize = lambda self, text, bos: own.encode(text, add_special_tokens=False).ids
ctransformers.LLM.detokenize = lambda self, ids: own.decode(ids, False)
ctransformers.LLM.__call__ = lambda self, *_, **__: [own.decode(list(self.generate()), False)]
"""
    for result in results.values():
        exits(1, script := script_of(result, tmp_path))
        exits(0, script, first=repaired)


@pytest.mark.parametrize(
    ("check", "kind", "fault"),
    [
        ("constraint[choice]", "mask", IN_THE_MASK.format("after.half().float()")),
        ("constraint[json]", "constraint", WRONGLY_COMPILED),
        ("a_met_constraint", "tokens", IN_THE_MASK.format(BEST_IS_BANNED)),
    ],
    ids=["mask", "constraint", "tokens"],
)
def test_outlines(check, kind, fault, tmp_path, monkeypatch):
    for owner, name in ((outlines_core.OutlinesCoreLogitsProcessor, "_bias_logits_torch"), (outlines_core, "Index")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    exec(fault, {})
    result = result_of("tiny:llama", check, **QUICK)
    assert result.kind == kind
    script = script_of(result, tmp_path)
    exits(1, script, first=fault)
    exits(0, script)


@pytest.mark.skipif(metadata.version("outlines_core") != "0.2.14", reason="a fault of one release")
def test_a_choice_that_outlines_cannot_reach(tmp_path):
    script = script_of(result_of("tiny:llama", "[prefix]"), tmp_path)
    assert "stops after 'no'" in exits(1, script)
    script.write_text(script.read_text().replace('CONSTRAINT = ["no", "none"]', 'CONSTRAINT = ["no", "yes"]'))
    exits(0, script)
