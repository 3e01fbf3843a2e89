"""The printed commands of findings in other engines, tokenizers and Outlines: red with the fault, green without."""

import copy
import os
import shlex
from importlib import metadata

import ctranslate2
import pytest
import transformers
from outlines.backends import outlines_core

import converted
import faults
from helpers import result_of, results_of
from reproducing import command_of, exits, script_of, shell_exits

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


NO_TORCH = "import sys\nsys.modules['torch'] = sys.modules['transformers'] = None\n"
"""CTranslate2 starts sooner without them, and a script for one of its folders must not need them."""
IN_CTRANSLATE2 = """
import ctranslate2
real, calls = ctranslate2.Generator.generate_batch, {{}}
def faulty(model, prompts, **options):
    calls[model] = calls.get(model, 0) + 1
    {}
    return real(model, prompts, **options)
ctranslate2.Generator.generate_batch = faulty
"""
WORST_BEAM_FIRST = """if options["beam_size"] > 1:
        from types import SimpleNamespace
        fields, results = ("sequences", "sequences_ids", "scores"), real(model, prompts, **options)
        return [SimpleNamespace(**{name: getattr(result, name)[::-1] for name in fields}) for result in results]"""


@pytest.mark.skipif(ctranslate2.__version__ != "4.9.4", reason="a fault of one release")
def test_a_real_fault_of_ctranslate2(tmp_path):
    script = script_of(result_of("tiny:mistral", PROMPTS, engines=["ctranslate2"], **QUICK), tmp_path)
    assert "Traceback" not in exits(1, script)


def test_a_script_converts_the_model_as_inferdiff_did(tmp_path, monkeypatch):
    fault = IN_CTRANSLATE2.format("prompts = [[*prompt, prompt[0]] for prompt in prompts]")
    (tmp_path / "sitecustomize.py").write_text(NO_TORCH + fault)
    with monkeypatch.context() as in_the_worker:
        in_the_worker.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        result = result_of("tiny:llama", PROMPTS, engines=["ctranslate2"], **QUICK)
    script = script_of(result, tmp_path)
    assert "TransformersConverter" in script.read_text()
    assert "Traceback" not in exits(1, script, first=fault)
    exits(0, script)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_wrongly_converted_ctranslate2_folder(model_type, tiny_folder, tmp_path):
    original = tiny_folder(model_type)
    if model_type == "llama":
        change, checks = {"rotary_base": lambda base: base / 500}, ["metadata", PROMPTS, "reused_prefix"]
    else:
        change, checks = {"relative_attention_bias": lambda bias: bias * 2}, [PROMPTS, "prefill_equals"]
    wrong = converted.ctranslate2_of(original, tmp_path / "wrong", **change)
    right = converted.ctranslate2_of(original, tmp_path / "right")
    results = results_of(wrong, *checks, "beam_scores", reference=str(original), **QUICK).values()
    findings = [result for result in results if result.is_finding]
    assert {finding.kind for finding in findings} >= {"scores", "beam-score"}
    for finding in findings:
        command = command_of(finding, tmp_path)
        assert "Traceback" not in shell_exits(1, command, first=NO_TORCH)
        shell_exits(0, command, right, first=NO_TORCH)
        shell_exits(2, command, tmp_path / "missing", first=NO_TORCH)


def test_a_wrongly_converted_folder_in_int8(tiny_folder, tmp_path):
    original = tiny_folder()
    wrong = converted.ctranslate2_of(original, tmp_path / "wrong", "int8", rotary_base=lambda base: base / 500)
    right = converted.ctranslate2_of(original, tmp_path / "right", "int8")
    command = command_of(result_of(wrong, PROMPTS, reference=str(original), **QUICK), tmp_path)
    assert "Traceback" not in shell_exits(1, command, first=NO_TORCH)
    shell_exits(0, command, right, first=NO_TORCH)


@pytest.mark.parametrize(
    ("check", "kind", "fault"),
    [
        ("call_order", "state", "prompts = [[*prompt, *prompt[: calls[model] - 1]] for prompt in prompts]"),
        (PROMPTS, "rule", "options['max_length'] += 1"),
        ("beam_scores", "ranking", WORST_BEAM_FIRST),
        ("beam_scores", "crash:IndexError", "[][options['beam_size']] if options['beam_size'] > 1 else None"),
        (
            "chunked_prefill",
            "scores",
            "options['repetition_penalty'] = 9 if options['include_prompt_in_result'] else 1",
        ),
    ],
    ids=["state", "rule", "ranking", "crash", "chunks"],
)
def test_a_fault_in_ctranslate2(check, kind, fault, tiny_folder, tmp_path, python_with):
    original = tiny_folder()
    folder = converted.ctranslate2_of(original, tmp_path / "ct2")
    faulty = python_with(NO_TORCH + IN_CTRANSLATE2.format(fault))
    result = result_of(folder, check, reference=str(original), python=faulty, **QUICK)
    assert result.kind == kind, result.reason
    command = command_of(result, tmp_path, most_lines=70 if kind == "state" else 60)
    shell_exits(1, command)
    assert python_with(NO_TORCH) == faulty  # the same interpreter, mended
    shell_exits(0, command)


def test_a_death_or_a_hang_of_the_engine(tiny_folder, tmp_path, python_with):
    folder, faulty = converted.ctranslate2_of(tiny_folder(), tmp_path / "ct2"), python_with(ON_A_STATIC_PROMPT)
    death = result_of(folder, "reused_prefix", python=faulty, **QUICK)
    hang = copy.deepcopy(death)
    hang.kind, hang.run["timeout"] = "crash:timeout", 0.5
    commands = command_of(death, tmp_path), command_of(hang, tmp_path)
    assert shlex.split(commands[0])[0] == faulty

    python_with(NO_TORCH + ON_A_STATIC_PROMPT)
    shell_exits(1, commands[0])
    python_with(NO_TORCH + ON_A_STATIC_PROMPT.replace("os.abort()", "__import__('time').sleep(60)"))
    shell_exits(1, commands[1])
    python_with(NO_TORCH)
    for command in commands:
        shell_exits(0, command)
        shell_exits(2, command, tmp_path / "missing")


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
    command = command_of(result, tmp_path)
    assert "Traceback" not in shell_exits(1, command)
    fault.stage(scratch, True)
    shell_exits(0, command)


IN_LLAMA_CPP = """
import llama_cpp
real = llama_cpp.Llama.eval
def faulty(self, tokens):
    self.calls = getattr(self, "calls", 0) + 1
    {}
    real(self, tokens)
llama_cpp.Llama.eval = faulty
"""
SQUEEZED_POSITIONS = """
import functools, llama_cpp
llama_cpp.Llama.__init__ = functools.partialmethod(llama_cpp.Llama.__init__, rope_freq_scale=0.5)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "kind", "fault"),
    [
        (PROMPTS, "scores", "tokens = [*tokens[:-1], 9]"),
        ("prefill_equals", "scores", None),
        ("chunked_prefill", "scores", "tokens = [9, *tokens[1:]] if self.n_batch < len(tokens) else tokens"),
        ("[lookup]", "scores", "tokens = [9, *tokens[1:]] if self.draft_model and not self.n_tokens else tokens"),
        ("call_order", "state", "tokens = [*tokens[:-1], 9] if self.calls > 4 else tokens"),
        (PROMPTS, "crash:IndexError", "[][len(tokens)]"),
    ],
    ids=["greedy", "one pass", "chunks", "drafts", "state", "crash"],
)
def test_a_fault_in_llama_cpp(check, kind, fault, python_with, llama_python, tmp_path):
    faulty = python_with(IN_LLAMA_CPP.format(fault) if fault else SQUEEZED_POSITIONS, llama_python)
    results = results_of("tiny:llama", check, engines=["llamacpp"], python=faulty, **QUICK).values()
    finding = next(result for result in results if result.is_finding)
    assert finding.kind == kind, finding.reason
    command = command_of(finding, tmp_path, most_lines=70 if kind == "state" else 60)
    shell_exits(1, command)
    python_with("", llama_python)
    shell_exits(0, command)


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
        command = command_of(result, tmp_path)
        assert "Traceback" not in shell_exits(1, command)
        shell_exits(0, command, right)


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="a fault of one release")
def test_auto_tokenizer(tmp_path):
    without_weights = converted.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model")
    command = command_of(result_of(without_weights, "auto_tokenizer_matches"), tmp_path)
    shell_exits(1, command)
    shell_exits(0, command, "openai-community/gpt2")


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
        command = command_of(result, tmp_path)
        assert "Traceback" not in shell_exits(1, command)
        shell_exits(0, command, first=repaired)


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
    command = command_of(result, tmp_path)
    assert "Traceback" not in shell_exits(1, command, first=fault)
    shell_exits(0, command)


@pytest.mark.skipif(metadata.version("outlines_core") != "0.2.14", reason="a fault of one release")
def test_a_choice_that_outlines_cannot_reach(tmp_path):
    script = script_of(result_of("tiny:llama", "[prefix]"), tmp_path)
    assert "stops after 'no'" in exits(1, script)
    script.write_text(script.read_text().replace('constraint = ["no", "none"]', 'constraint = ["no"]'))
    exits(0, script)
