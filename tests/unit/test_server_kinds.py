"""What is sent to each kind of server, and what is read from it. The shapes are those of each one's source or docs."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.trace import Precision
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.dialects import DIALECTS, dialect_of
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.text_engine import TextEngine
from inferdiff.engines.vllm.plugin import Vllm

QUESTION = {"messages": [{"role": "user", "content": "Hello"}]}


class Pages:
    """In place of a client: what some paths give."""

    def __init__(self, pages):
        self._pages = pages

    def optional_object(self, path):
        return self._pages.get(path, {})

    def sanitize(self, said):
        return str(said)


def described(card, **pages):
    client = Pages({f"/{path.replace('__', '/')}": page for path, page in pages.items()})
    dialect = next(each for each in DIALECTS.values() if each.recognises(client, card))
    return dialect.describe(client, Served("URL", "URL", card["id"], dialect.kind), card)


def sglang(**said):
    return described({"id": "base", "owned_by": "sglang"}, server_info=said)


@pytest.fixture
def against_a_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return Options(["URL"], reference=str(tmp_path))


def precision_of(served, options):
    return assumptions.precision_of(served, SimpleNamespace(precision=Precision.plain), options)


def test_sglang_is_asked_for_an_adapter_after_its_base():
    assert dialect_of(sglang()).adapter_fields(sglang(), "sql") == {"model": "base:sql"}


def test_sglang_tells_its_float8(against_a_checkpoint):
    plain = precision_of(sglang(quantization=None, kv_cache_dtype="auto"), against_a_checkpoint)
    small = precision_of(sglang(quantization="fp8", kv_cache_dtype="mxfp8"), against_a_checkpoint)
    assert plain == Precision.plain("bfloat16")
    assert (small.matrices, small.cache) == ("float8/row", "float8")


def lm_studio(engine, quantization):
    own = {"data": [{"id": "m", "compatibility_type": engine, "quantization": quantization}]}
    return described({"id": "m", "owned_by": "organization_owner"}, api__v0__models=own)


def vllm_with(*arguments, device="cpu"):
    load = SimpleNamespace(dtype="bfloat16", device=device, artifact=None, original=None)
    launch = Vllm.program.read(["vllm", "serve", "model", "--dtype", "bfloat16", *arguments])
    return Vllm().known(Vllm.program.known(Served("URL", "URL", "model", "vLLM"), launch), load)


@pytest.mark.parametrize(
    ("serve", "says"),
    [
        (lambda: sglang(quantization="mxfp4"), "quantized as mxfp4"),
        (lambda: sglang(kv_cache_dtype="fp8_e5m2"), "KV cache as fp8_e5m2"),
        (lambda: lm_studio("mlx", "4bit"), "quantized as 4bit"),
        (lambda: lm_studio("gguf", "Q4_K_M"), "serves a GGUF file"),
        (lambda: vllm_with("--quantization=mxfp4"), "quantized as mxfp4"),
        (lambda: vllm_with("--kv_cache_dtype", "nvfp4"), "KV cache as nvfp4"),
    ],
)
def test_a_loss_without_a_floor_is_named_and_never_a_finding(serve, says, against_a_checkpoint):
    with pytest.raises(UsageError, match=says):
        assumptions.computed_in(serve(), against_a_checkpoint)
    assert assumptions.computed_in(serve(), Options(["URL"]))


def test_a_quantized_reference_explains_a_quantized_server(against_a_checkpoint):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}
    Path(against_a_checkpoint.reference, "config.json").write_text(json.dumps(config))
    for name in ("fp8", "awq_marlin"):
        assert precision_of(sglang(quantization=name), against_a_checkpoint) == Precision.plain("bfloat16")


def test_lm_studio_tells_its_floats(against_a_checkpoint):
    assert assumptions.computed_in(lm_studio("gguf", "F16"), against_a_checkpoint) == "float16"


@pytest.mark.parametrize(("device", "truncates"), [("cpu", True), ("cuda:0", False)])
def test_only_vllms_cpu_kernels_may_round_towards_zero(device, truncates):
    engine = ServerEngine(vllm_with(device=device), 1, Precision.plain("bfloat16"), None, None)
    assert engine.info.truncates == truncates


def test_vllm_finds_the_tools_beside_its_python(tmp_path):
    load = SimpleNamespace(
        artifact=SimpleNamespace(facts=dict, path=tmp_path),
        host=SimpleNamespace(worker=SimpleNamespace(python=tmp_path / "env/bin/python")),
        dtype="bfloat16",
        device="cuda:0",
        options=Options(["model"]),
        lora=lambda: None,
    )
    path = Vllm().variables(load, tmp_path)["PATH"]
    assert path == f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}"


def test_tgi_gets_no_top_p_of_1_and_has_its_own_finish_reasons():
    served = described({"id": "org/m", "owned_by": "org/m"}, info={"router": "text-generation-router"})
    dialect = dialect_of(served)
    assert "top_p" not in dialect.request(served, Chat.of(QUESTION, ChatSettings(4, top_p=1.0)))[1]
    assert dialect.request(served, Chat.of(QUESTION, ChatSettings(4, top_p=0.5)))[1]["top_p"] == 0.5
    [choice] = dialect.in_openai_shape({"choices": [{"finish_reason": "stop_sequence"}]})["choices"]
    assert choice["finish_reason"] == "stop"


def test_mlx_is_asked_for_the_likeliest_tokens_only_where_the_best_is_the_chosen_one():
    served = described({"id": "m", "object": "model", "created": 1}, health={"status": "ok"})
    for prompt, temperature, top in (QUESTION, 0, None), ("Once", 1.0, None), ("Once", 0, 11):
        body = dialect_of(served).request(served, Chat.of(prompt, ChatSettings(4, 20, temperature=temperature)))[1]
        assert (body["logprobs"] is True, body.get("top_logprobs")) == (True, top)


def test_mlxs_likeliest_tokens_are_sorted_and_named_by_their_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)  # as after `scripts/setup server`
    listed = [(9, "<0x0A>", -3.0), (7, "\u2581to", -1.0), (5, "\u0120the", -1.0)]
    top = [{"id": token, "token": spelling, "logprob": score} for token, spelling, score in listed]
    reply = {"choices": [{"logprobs": {"content": [top[0] | {"top_logprobs": top}]}}]}
    [step] = DIALECTS["mlx_lm.server"].in_openai_shape(reply)["choices"][0]["logprobs"]["content"]
    assert (step["token"], [token["token"] for token in step["top_logprobs"]]) == (" the", [" the", " to", "\n"])


def test_vllms_rust_front_end_gets_no_field_that_it_refuses():
    served = described({"id": "m", "owned_by": "vllm-frontend-rs"})
    body = dialect_of(served).request(served, Chat.of(QUESTION, ChatSettings(4, 5)))[1]
    assert (body["return_token_ids"], "return_prompt_text" in body) == (True, False)


def test_openrouter_is_held_to_one_provider():
    cards, dialect = {"org/m": {"id": "org/m", "canonical_slug": "org/m-1"}}, DIALECTS["OpenRouter"]
    with pytest.raises(UsageError, match="--served-model org/m@PROVIDER"):
        dialect.card_for(cards, "org/m")
    served = described(dialect.card_for(cards, "org/m@deepinfra"))
    body = dialect_of(served).request(served, Chat.of(QUESTION, ChatSettings(4, 5)))[1]
    assert (body["model"], body["provider"]) == ("org/m", {"only": ["deepinfra"], "allow_fallbacks": False})


@pytest.mark.parametrize("kind", DIALECTS)
def test_checks_are_told_which_kinds_take_only_text(kind):
    served = Served("URL", "URL", "model", kind, without_ids="it takes none")
    info = TextEngine(served, 1, Precision.plain("float32"), None, None).info
    assert info.is_of_a_text_only_kind == (kind in ("Ollama", "Ollama on MLX", "TGI", "mlx_lm.server", "OpenRouter"))
