"""inferdiff.assert_agree, as another project uses it."""

import copy
import dataclasses
import logging
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import converted
from inferdiff import NotCompared, Output, assert_agree
from inferdiff.core.options import DTYPES
from inferdiff.models.tiny import write_tiny
from records import ROOT, python

IDS = [list(range(20, 33))]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def written(model_type):
        if not (root / model_type).exists():
            write_tiny(model_type, 0, root / model_type)
        return root / model_type

    return written


@pytest.fixture
def load(folder_of):
    def loaded(model_type="llama", dtype="float32", **more):
        auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
        return auto.from_pretrained(folder_of(model_type), dtype=dtype, **more)

    return loaded


@pytest.fixture
def model(load):
    return load()


def logits_of(model, change=lambda logits: logits):
    return lambda ids: change(model(torch.tensor([ids])).logits[0].detach())


def generation_of(model, change=lambda tokens, logprobs: Output(tokens, logprobs=logprobs)):
    def sample(ids):
        settings = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": True}
        output = model.generate(torch.tensor([ids]), **settings, output_logits=True, return_dict_in_generate=True)
        tokens = output.sequences[0, -10:]
        return change(tokens, torch.cat(output.logits).log_softmax(-1)[range(10), tokens])

    return sample


def scaled(model, factor=1.01):
    model.model.layers[1].self_attn.scaling *= factor
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "t5"])
def test_healthy_models_agree(load, model_type, dtype):
    agreement = assert_agree(
        load(model_type), load(model_type, dtype), prompts=["Some text, long enough."], new_tokens=8
    )
    assert agreement.positions == 23 + 8
    assert 0 < agreement.multiple < 8
    assert 0 < agreement.sensitivity < (1e-4 if dtype == "float32" else 0.2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        agreement.positions = 0


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("float16", 1.1), ("bfloat16", 1.5)])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_wrong_attention_scale_is_caught(load, model_type, dtype, factor):
    with pytest.raises(AssertionError, match=rf"DIVERGED .*sdpa attention.* cpu {dtype}\n.* times the noise floor"):
        assert_agree(load(model_type), scaled(load(model_type, dtype), factor), prompts=IDS)


def test_a_fault_in_cross_attention_is_caught(load):
    wrong = load("t5")
    wrong.decoder.block[0].layer[1].EncDecAttention.k.register_forward_hook(lambda _, x, keys: keys * 1.01)
    for candidate in (wrong, generation_of(wrong)):
        with pytest.raises(AssertionError, match="DIVERGED"):
            assert_agree(wrong, candidate, prompts=IDS)
    assert assert_agree(wrong, generation_of(load("t5")), prompts=IDS).positions == 10


def test_a_model_generates_with_its_own_cache(model, monkeypatch):
    update = transformers.StaticCache.update
    monkeypatch.setattr(transformers.StaticCache, "update", lambda self, k, *a, **kw: update(self, k * 1.01, *a, **kw))
    assert_agree(model, model, prompts=IDS)
    model.generation_config.cache_implementation = "static"
    with pytest.raises(AssertionError, match=r"(?s)static cache.*Call: generate on prompts\[0\].*1 sequence agreed"):
        assert_agree(model, model, prompts=IDS)


def test_a_checkpoints_generation_settings_raise_no_alarm(model):
    model.generation_config.update(do_sample=True, repetition_penalty=2.0, num_beams=3, max_length=5, eos_token_id=7)
    assert assert_agree(model, model, prompts=IDS).positions == 13 + 16


def test_experts_without_a_cache_raise_no_alarm(load):
    experts = load("mixtral")
    experts.generation_config.use_cache = False
    assert assert_agree(experts, experts, prompts=IDS, new_tokens=4).positions == 13 + 4


def test_a_patched_forward_is_not_shared_with_the_reference(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda hidden, plain=mlp.forward: plain(hidden) * 1.001
    with pytest.raises(AssertionError, match="DIVERGED"):
        assert_agree(model, model, prompts=IDS)


def test_a_compiled_model_runs_compiled(model):
    def miscompile(graph, inputs):
        return lambda *given: [each * 1.001 if each.is_floating_point() else each for each in graph(*given)]

    try:
        with pytest.raises(AssertionError, match=r"compiled\) against"):
            assert_agree(model, torch.compile(model, backend=miscompile), prompts=IDS)
    finally:
        torch.compiler.reset()


def test_the_usual_causes_are_named(model, load):
    tuned = load()
    tuned.model.norm.weight.data *= 1.01
    with pytest.raises(AssertionError, match=r"the same weights: 1 of \d+ differ, first model\.norm\.weight"):
        assert_agree(model, tuned, prompts=IDS)
    with pytest.raises(AssertionError, match=r"rotary frequencies .* are rounded to 16 bits"):
        assert_agree(model, load().half(), prompts=[[5 + index % 100 for index in range(1000)]])


def test_functions_are_judged(model, load):
    for function in (logits_of, generation_of):
        assert assert_agree("tiny:llama", function(model), prompts=IDS).positions in (10, 13)
        with pytest.raises(AssertionError, match="times the noise floor"):
            assert_agree(model, function(scaled(load())), prompts=IDS)
    rounded = logits_of(load(dtype="bfloat16"), lambda logits: logits.float().tolist())
    assert assert_agree(model, rounded, prompts=np.array(IDS), dtype=torch.bfloat16).sensitivity > 0.01
    with pytest.raises(AssertionError, match="pass dtype"):
        assert_agree(model, rounded, prompts=IDS)


def test_converted_files_are_judged(model, folder_of, tmp_path, llama_python):
    right = converted.gguf_of(folder_of("llama"), tmp_path / "right.gguf")
    assert assert_agree(model, right, prompts=IDS).positions == 13 + 16
    fault = ("blk.1.ffn_up.weight", lambda values: values * 1.1)
    wrong = converted.gguf_of(folder_of("llama"), tmp_path / "wrong.gguf", tensor=fault)
    with pytest.raises(AssertionError, match=r"DIVERGED .*wrong\.gguf in llama\.cpp"):
        assert_agree(folder_of("llama"), wrong, prompts=IDS)
    wrong = converted.gguf_of(folder_of("llama"), tmp_path / "base.gguf", metadata={"llama.rope.freq_base": 10_001.0})
    with pytest.raises(AssertionError, match="RoPE base"):
        assert_agree(folder_of("llama"), wrong, prompts=IDS)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_scores_that_are_not_finite_fail(load, model_type):
    model = load(model_type, "bfloat16")
    with pytest.raises(AssertionError, match="not finite: it gives nan at 1 of 13 tokens, first at token 4"):
        assert_agree(model, logits_of(model, lambda rows: rows.index_fill(0, torch.tensor(3), torch.nan)), prompts=IDS)


def test_too_little_is_never_a_pass(model, load):
    assert not issubclass(NotCompared, AssertionError)
    with pytest.raises(NotCompared, match="only 4 positions"):
        assert_agree(model, logits_of(model), prompts=[[5, 6, 7, 8]] * 5)
    experts = load("mixtral", "bfloat16")
    with pytest.raises(NotCompared, match=r"1 of 1 sequence could not be compared: .* tie between experts"):
        assert_agree(experts, logits_of(experts, lambda logits: logits * 2), prompts=IDS)
    model.generation_config.cache_implementation = "quantized"
    with pytest.raises(NotCompared, match="quantized cache"):
        assert_agree(model, model, prompts=IDS)
    deaf = load()
    deaf.lm_head.weight.data.zero_()
    with pytest.raises(NotCompared, match="does not depend on its prompt"):
        assert_agree(deaf, deaf, prompts=IDS)
    deaf.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(NotCompared, match="no noise floor"):
        assert_agree(deaf, deaf, prompts=IDS)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"prompts": "one text"}, TypeError, r"not one string: write prompts=\[text\]"),
        ({"prompts": [5, 6, 7]}, TypeError, r"prompts\[0\] is not a prompt.*list of its own"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, TypeError, "list of its own"),
        ({"prompts": {"input_ids": IDS}}, TypeError, "takes a list, not dict"),
        ({"prompts": [[1.0, 2.0]]}, TypeError, r"prompts\[0\] is not a prompt"),
        ({"prompts": []}, ValueError, "prompts is empty"),
        ({"prompts": ["text", ""]}, ValueError, r"prompts\[1\] is empty"),
        ({"prompts": [[5, -100]]}, ValueError, "holds the id -100, but the model has the ids 0 to 127"),
        ({"prompts": [[5] * 100_000]}, ValueError, "100,000 tokens long"),
        ({"new_tokens": 0}, ValueError, "1 or more"),
        ({"dtype": "int8"}, ValueError, "one of float32, float16, bfloat16"),
        ({"tokenizer": "gpt2"}, TypeError, "a tokenizer of transformers, not str"),
        ({"candidate": None}, TypeError, "not NoneType"),
        ({"candidate": torch.nn.Linear(2, 2)}, TypeError, "pass a function"),
        ({"candidate": "no/such/file.gguf"}, ValueError, "no folder or file"),
        ({"candidate": "http://127.0.0.1:8080"}, TypeError, "a hub id or None"),
        ({"reference": len}, TypeError, "comes first"),
    ],
)
def test_bad_arguments_are_named(model, given, error, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(error, match=message):
        assert_agree(**{"reference": model, "candidate": model} | given)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (logits_of, lambda rows: rows[-1], r"shape \(128,\) in place of \(13, 128\)"),
        (logits_of, lambda rows: rows.T, r"shape \(128, 13\) in place of \(13, 128\)"),
        (logits_of, lambda rows: rows[:, :100], "rows of 100 logits, but the model's vocabulary has 128"),
        (logits_of, lambda rows: rows.softmax(-1), "probabilities in place of logits"),
        (logits_of, lambda rows: rows.argmax(-1), "int64 in place of floats"),
        (logits_of, lambda rows: rows.half(), 'pass dtype="float16"'),
        (logits_of, lambda rows: None, "returned None in place of"),
        (generation_of, lambda tokens, scores: (tokens, scores), r"tuple in place of .* inferdiff\.Output"),
        (generation_of, lambda tokens, scores: Output(tokens), "neither logits nor logprobs"),
        (generation_of, lambda tokens, scores: Output([], logprobs=[]), "no tokens"),
        (generation_of, lambda tokens, scores: Output("text", logprobs=scores), "type str as tokens"),
        (generation_of, lambda tokens, scores: Output(tokens + 128, logprobs=scores), "the ids 0 to 127"),
        (generation_of, lambda tokens, scores: Output(tokens, logprobs=scores.exp()), "look like probabilities"),
        (generation_of, lambda tokens, scores: Output(tokens, logprobs=scores[1:]), r"\(9,\) in place of \(10,\)"),
        (generation_of, lambda tokens, scores: Output(IDS[0] + tokens.tolist(), logprobs=scores), "with the prompt"),
    ],
)
def test_bad_returns_are_named(model, function, change, message):
    with pytest.raises(ValueError, match=message):
        assert_agree(model, function(model, change), prompts=IDS)


def test_models_that_do_not_belong_together_are_refused(model, load):
    larger = load()
    larger.resize_token_embeddings(130, mean_resizing=False)
    with pytest.raises(ValueError, match="128 tokens and the candidate's 130"):
        assert_agree(model, larger)
    with pytest.raises(ValueError, match="only one of them has an encoder"):
        assert_agree(model, load("t5"))
    with pytest.raises(ValueError, match=r"encoder-decoder model needs an inferdiff\.Output"):
        assert_agree(load("t5"), logits_of(model), prompts=IDS)


def test_a_model_built_in_memory_needs_no_tokenizer(model):
    model.name_or_path = ""
    assert assert_agree(model, logits_of(model)).positions >= 24
    with pytest.raises(ValueError, match="has no tokenizer: pass tokenizer="):
        assert_agree(model, model, prompts=["text"])


def test_an_error_in_the_function_stays_the_callers(model):
    with pytest.raises(ZeroDivisionError) as raised:
        assert_agree(model, lambda ids: 1 / 0, prompts=IDS)
    assert "called the candidate with a list of 13 token ids" in raised.value.__notes__[0]


def state_of(model, tokenizer):
    backends = torch.backends
    flags = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    return {
        "modules": [(set(vars(each)), each.training, len(each._forward_hooks)) for each in model.modules()],
        "tensors": [(t.dtype, t.requires_grad, t.sum().item()) for t in (*model.parameters(), *model.buffers())],
        "configs": copy.deepcopy((vars(model.config), vars(model.generation_config))),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "random": (random.getstate(), np.random.get_state()[1:3][0].tolist(), torch.get_rng_state().tolist()),
        "torch": ([each.fp32_precision for each in flags], torch.is_grad_enabled(), torch.get_default_dtype()),
        "logging": (transformers.logging.get_verbosity(), logging.root.level, list(warnings.filters)),
        "files": (Path.cwd(), list(Path.cwd().iterdir())),
    }


@pytest.mark.parametrize("flag", ["older", "newer"])
def test_the_callers_process_is_left_as_it_was(load, folder_of, flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load("mixtral", attention_dropout=0.5, output_router_logits=True).train()
    model.model.layers[0].eval()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder_of("mixtral"))
    tokenizer.backend_tokenizer.enable_truncation(5)

    def failing(ids):
        return np.random.standard_normal((len(ids), 128)) + random.random() + torch.rand(1).item()

    try:
        if flag == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert_agree(model, "tiny:mixtral", prompts=IDS, new_tokens=1)  # all imports are done after it
        warnings.simplefilter("error")
        before = state_of(model, tokenizer)
        assert assert_agree(model, model, prompts=["More than five."], tokenizer=tokenizer).positions == 15 + 16
        assert_agree(model, "tiny:mixtral", prompts=IDS, new_tokens=1)
        with pytest.raises(AssertionError):
            assert_agree("tiny:llama", failing, prompts=IDS)
        assert state_of(model, tokenizer) == before
        assert flag == "newer" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_autocast_reaches_only_the_candidate(model):
    with torch.autocast("cpu", torch.bfloat16):
        assert_agree(model, model, prompts=IDS, dtype="bfloat16")
        with pytest.raises(AssertionError, match="times the noise floor"):
            assert_agree(model, model, prompts=IDS)


def test_importing_it_is_light_and_it_needs_no_pytest():
    code = """
import sys
import inferdiff, inferdiff.adapter
assert not {"numpy", "torch", "pytest"} & set(sys.modules)
sys.modules["pytest"] = sys.modules["_pytest"] = sys.modules["hypothesis"] = None
print(inferdiff.assert_agree("tiny:llama", "tiny:llama", prompts=["Eight or more."], new_tokens=2).positions)
"""
    run = python("-c", code)
    assert (run.returncode, run.stdout) == (0, "16\n"), run.stderr


def test_the_manuals_example_runs_in_another_project(pytester, folder_of):
    [example] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text())
    faults = """

def test_wrong(model):
    inferdiff.assert_agree(model, lambda ids: model(torch.tensor([ids])).logits * 1.001)

def test_raises(model):
    inferdiff.assert_agree(model, lambda ids: ids.shape)
"""
    pytester.makepyfile(test_mine=re.sub(r'MODEL = ".*"', f"MODEL = {str(folder_of('llama'))!r}", example) + faults)
    run = pytester.runpytest_subprocess("-p", "no:cacheprovider")
    run.assert_outcomes(passed=3, failed=2)
    run.stdout.fnmatch_lines(["E * AssertionError: DIVERGED *", "E * times the noise floor*", "E *AttributeError*"])
    assert not re.search(r"inferdiff/\S+\.py:\d+", run.stdout.str())
    left = {path.name for path in pytester.path.iterdir() if not path.name.startswith("runpytest")}
    assert left <= {"test_mine.py", "__pycache__", "stdout", "stderr"}
