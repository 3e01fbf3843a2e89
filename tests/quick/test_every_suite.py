"""Each suite passes on a healthy tiny model, and catches a planted fault."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from safetensors.torch import load_file, save_file

import faults
import request_faults
from faults.constraints import mask_adds_the_size_of_its_batch
from helpers import session_of
from inferdiff.core.options import SUITES
from inferdiff.engines.registry import maker_of
from inferdiff.models.files import resolve
from inferdiff.models.schemes import parse_scheme
from inferdiff.models.tiny import write_tiny
from toy_server import faults as server_faults
from toy_server import shared_url


@dataclass(frozen=True)
class Planted:
    suite: str
    check: str
    """It passes without the fault, and catches it."""
    kind: str
    """Of the finding."""
    options: Callable
    """Takes pytest's ``request`` and whether to plant the fault. Returns the options of a run."""


def in_the_server(fault):
    def options(request, faulty):
        served_model = fault if faulty else server_faults.HEALTHY
        return {"model": shared_url(), "reference": "tiny:chat", "served_model": served_model}

    return options


def by_its_url_alone(fault, **more):
    def options(request, faulty):
        served_model = fault if faulty else server_faults.READER
        return {"model": shared_url(), "served_model": served_model, "dtype": None, **more}

    return options


def in_transformers(plant):
    def options(request, faulty):
        return {"model": "tiny:llama", "plant": plant if faulty else None}

    return options


def in_a_copy(model_type, spoil):
    """The model is a copy of its reference's folder, and ``spoil`` edits that copy."""

    def options(request, faulty):
        folder = request.getfixturevalue("tmp_path")
        write_tiny(model_type, 0, folder / "original")
        copy = shutil.copytree(folder / "original", folder / "copy")
        if faulty:
            spoil(copy)
        return {"model": copy, "reference": str(folder / "original")}

    return options


def halve_the_rope_base(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] /= 2
    (folder / "config.json").write_text(json.dumps(config))


def drop_the_last_merges(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    del tokenizer["model"]["merges"][-20:]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def scales_are_squared_in_a_quantized_file(request, faulty):
    folder = request.getfixturevalue("tmp_path")
    scheme = parse_scheme("w4a16")
    quantized = maker_of(scheme).quantize(resolve("tiny:bpe", folder), scheme, "cpu", None).path
    copy = shutil.copytree(quantized, folder / "quantized")
    if faulty:
        [file] = copy.glob("*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        tensors["model.layers.1.self_attn.q_proj.weight_scale"].square_()
        save_file(tensors, file, {"format": "pt"})
    return {"model": copy, "reference": "tiny:bpe", "dtype": None, "windows": 8}


def wrong_norm_epsilon_in_translations(request, faulty):
    folder = request.getfixturevalue("tmp_path")
    parallel = folder / "source.txt", folder / "target.txt"
    for file in parallel:
        file.write_text("a ferry\nthe last ferry\n")
    return in_transformers(faults.wrong_norm_epsilon)(request, faulty) | {"parallel": parallel}


PLANTED = [
    Planted("conversion", "metadata_match_the_original", "metadata", in_a_copy("llama", halve_the_rope_base)),
    Planted("tokenization", "ids_match[code]", "ids", in_a_copy("bpe", drop_the_last_merges)),
    Planted(
        "decoding", "cache_equals_no_cache[dynamic]", "scores", in_transformers(faults.first_cached_values_are_misread)
    ),
    Planted(
        "attention", "prefill_equals_eager[flash]", "scores", in_transformers(faults.kernel_pairs_grouped_heads_wrongly)
    ),
    Planted("quantization", "weights_lose_only_their_bits", "packing", scales_are_squared_in_a_quantized_file),
    Planted(
        "serving", "cached_prefix_equals_cold", "scores", in_the_server(server_faults.CACHE_KEEPS_A_TOKEN_TOO_MANY)
    ),
    Planted("chat", "reply_is_right_at_each_stage", "template", in_the_server(server_faults.DROPS_SYSTEM_MESSAGES)),
    Planted("chat", "stop_strings_end_the_reply[whole]", "stop", in_the_server(server_faults.SHOWS_STOP_STRINGS)),
    Planted("chat", "prompt_is_never_truncated[message]", "truncation", in_the_server(server_faults.CUTS_LONG_PROMPTS)),
    Planted(
        "chat", "streamed_reply_equals_whole[text]", "reply-text", in_the_server(server_faults.STREAM_LOSES_A_CHARACTER)
    ),
    Planted(
        "sampling",
        "tokens_follow_the_setting[temperature]",
        "distribution",
        in_transformers(request_faults.temperature_multiplies),
    ),
    Planted(
        "sense", "natural_text_scores_as_language", "language", by_its_url_alone(server_faults.WEIGHTS_ARE_SPOILED)
    ),
    Planted("sense", "output_does_not_repeat_endlessly", "repetition", by_its_url_alone(server_faults.STUTTERS)),
    Planted("sense", "start_of_a_long_context_is_kept", "context", by_its_url_alone(server_faults.FORGETS_ITS_START)),
    Planted(
        "soak", "probes_do_not_drift", "unstable", by_its_url_alone(server_faults.STREAMS_ARE_SCRAMBLED, minutes=0.01)
    ),
    Planted(
        "lora", "adapter_equals_merged_weights", "scores", in_transformers(request_faults.adapter_scale_is_not_applied)
    ),
    Planted("state", "call_order_changes_nothing", "state", in_transformers(faults.first_calls_prompt_length_is_kept)),
    Planted(
        "constrained", "output_satisfies_constraint[choice]", "mask", in_transformers(mask_adds_the_size_of_its_batch)
    ),
    Planted("translation", "translations_match_the_reference", "scores", wrong_norm_epsilon_in_translations),
    Planted("golden", "output_matches_golden", "scores", in_transformers(faults.wrong_norm_epsilon)),
]


def summary_of(suite, *checks, model, **options):
    session = session_of(model, *checks, suites=[suite], diagnose=0, **options)
    assert session.error is None, session.error
    return session.summary


# The launch suite restarts a real server, so integration/test_launch_commands.py and test_planted_flags.py have it.
@pytest.mark.parametrize("suite", [suite for suite in SUITES if suite != "launch"])
def test_the_whole_suite_is_green_on_a_healthy_model(suite, request):
    planted = [fault for fault in PLANTED if fault.suite == suite]
    assert planted, f"Add a fault to PLANTED that the suite {suite} catches."
    # The packaged known issues are real faults of the pinned libraries.
    summary = summary_of(suite, accept=["packaged"], **planted[0].options(request, False))
    assert summary.exit_code == 0, [(result.check, result.reason) for result in summary.results if result.is_red]
    passed = {result.check for result in summary.results if result.verdict == "pass"}
    assert passed >= {fault.check for fault in planted}


@pytest.mark.parametrize("fault", PLANTED, ids=lambda fault: f"{fault.suite}/{fault.check}")
def test_a_planted_fault_makes_the_suite_red(fault, request):
    summary = summary_of(fault.suite, fault.check, accept=["packaged"], **fault.options(request, True))
    assert {(result.verdict, result.kind) for result in summary.results} == {("diverged", fault.kind)}
    assert summary.exit_code == 1
