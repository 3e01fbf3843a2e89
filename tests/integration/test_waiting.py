"""Checks that wait for the sweeps of a streamed reference: the same verdicts, for few readings of the weights."""

import itertools
import socket
from dataclasses import replace
from unittest import mock

import pytest
import torch

from helpers import result_of, results_of, session_of, verdicts
from inferdiff.checks.pooled import pool
from inferdiff.core import suspects
from inferdiff.core.errors import Crash
from inferdiff.engines.transformers.loading import load
from inferdiff.models import memory
from inferdiff.reference.kept_outputs import KeptOutputs
from inferdiff.reference.sweeps import StreamedReference

TIGHT = 400_000
"""Room for one layer of a tiny model, and not for all."""
ONE_CHECK = {"model": "tiny:llama", "check": "prompts_match", "memory": TIGHT, "profile": "sweep"}


def wrong_rope_base(engine):
    table = engine.model.model.rotary_emb.inv_freq
    table /= 0.5 ** (torch.arange(len(table)) / len(table))


CHECKS = ("[dynamic]", "prompts_match", "pooled")
SHORT = {"dtype": "bfloat16", "profile": "sweep"}


def test_healthy_checks_share_their_sweeps_and_compare_as_much_as_in_memory():
    references = []
    results = results_of("tiny:mixtral", *CHECKS, **SHORT, memory=TIGHT, plant_in_reference=references.append)
    in_memory = results_of("tiny:mixtral", *CHECKS, **SHORT)
    assert verdicts(results) == verdicts(in_memory)
    assert [*verdicts(results).values()].count("pass") >= len(CHECKS)
    assert {name: (result.compared, result.multiples) for name, result in results.items()} == {
        name: (result.compared, result.multiples) for name, result in in_memory.items()
    }
    assert references[0].progress.count <= 3


def test_a_wrong_rope_base_is_named_and_shrunk_within_eight_sweeps():
    references = []
    results = results_of(
        "tiny:llama", *CHECKS, memory=TIGHT, plant=wrong_rope_base, plant_in_reference=references.append
    )
    suspect = results["pooled_scores_have_no_bias"].diagnosis["suspect"]
    assert (suspect["name"], suspect["estimate"]) == (suspects.ROPE_BASE, pytest.approx(5000, rel=0.01))
    assert any(note.startswith("Shrunk from") for note in results["prompts_match_the_reference"].notes)
    assert references[0].progress.count <= 8


@pytest.mark.parametrize(("diagnose", "hint"), [(None, "which --diagnose allows"), (60, "as if its RoPE base were")])
def test_a_cause_that_needs_too_many_sweeps_is_named_under_diagnose(diagnose, hint):
    with mock.patch.object(pool, "FOR_A_CAUSE", 1):
        result = result_of(**ONE_CHECK | {"check": "pooled"}, plant=wrong_rope_base, diagnose=diagnose)
    assert result.verdict == "diverged"
    assert hint in result.hint


def test_with_hidden_routing_all_sequences_flip_their_experts_in_one_sweep():
    def hide_routes(engine):
        wrong_rope_base(engine)
        prefill = engine.prefill
        engine.prefill = lambda *arguments: replace(prefill(*arguments), routes=None)

    references = []
    options = {"profile": "sweep", "memory": TIGHT, "plant_in_reference": references.append}
    result = result_of("tiny:mixtral", "pooled", plant=hide_routes, **options, diagnose=0)
    assert (result.verdict, references[0].progress.count) == ("diverged", 2)


def test_with_time_for_a_diagnosis_a_fault_is_localised():
    def scale(engine):
        engine.model.model.layers[2].self_attn.scaling *= 1.1

    found = result_of("tiny:llama", "[dynamic]", plant=scale, diagnose=120, memory=TIGHT)
    assert (found.verdict, found.diagnosis["module"]) == ("diverged", "model.layers.2.self_attn")


def test_without_a_cap_the_reference_streams_in_what_the_engine_leaves(tiny_folder):
    parameters = sum(each.numel() for each in load(tiny_folder(), "cpu", "float32").parameters())
    references = []
    with mock.patch.object(memory, "free_bytes", return_value=1.05 * memory.needed_bytes(parameters, "float32")):
        assert result_of("tiny:llama", "[dynamic]", plant_in_reference=references.append).verdict == "pass"
    assert isinstance(references[0], StreamedReference)


def test_a_cap_below_one_layer_is_refused_with_one_that_works():
    error = session_of("tiny:llama", "[dynamic]", memory=1000).error
    assert error.startswith("--memory is too small: the reference needs ")
    needed = float(error.split("needs ")[1].split(" KB")[0])
    assert result_of("tiny:llama", "[dynamic]", memory=int(needed * 1000)).verdict == "pass"


def spoiling(is_wrong, hangs=lambda number: False):
    """A fault in the engine's calls, by their number."""

    def plant(engine):
        generate = engine.generate
        numbers = itertools.count()

        def spoiled(prompts, settings):
            number = next(numbers)
            if hangs(number):
                raise Crash("crash:timeout", "It hung.")
            traces = generate(prompts, settings)
            if is_wrong(number):
                traces[0].logits[:] *= 1.05
            return traces

        engine.generate = spoiled

    return plant


def test_a_finding_stands_if_its_check_runs_again_and_finds_nothing():
    in_the_second_round = spoiling(lambda number: number == 3)  # each round has two prompts
    assert result_of(**ONE_CHECK, plant=in_the_second_round).verdict == "diverged"


def test_an_accepted_hang_hides_no_wrong_scores_that_still_wait(tmp_path):
    known = tmp_path / "known.toml"
    known.write_text(
        'format = 1\n[[issue]]\nid = "hangs"\nengine = "transformers"\nversions = "*"\ncause = "It hangs."\n'
        'checks = ["prompts_match_the_reference"]\nkinds = ["crash:timeout"]\n'
    )
    plant = spoiling(lambda number: number % 2 == 0, hangs=lambda number: number % 2 == 1)
    result = result_of(**ONE_CHECK, plant=plant, diagnose=0, known_issues=[known], accept=["hangs"])
    assert (result.verdict, result.accepted) == ("diverged", False)


def test_a_crash_is_reported_without_a_sweep():
    references = []
    plant = spoiling(lambda number: False, hangs=lambda number: number == 1)
    assert result_of(**ONE_CHECK, plant=plant, plant_in_reference=references.append).verdict == "crashed"
    assert references[0].progress.count == 0


def test_a_full_disk_leaves_the_check_not_run():
    def without_room(reference):
        reference._outputs._room = 0

    with mock.patch.object(KeptOutputs, "_written", side_effect=OSError(28, "No space left on device")):
        result = result_of(**ONE_CHECK, plant_in_reference=without_room)
    assert result.verdict == "not-run"
    assert "No space left on device" in result.reason


def test_a_translation_gets_its_figures_from_one_sweep(tmp_path):
    files = tmp_path / "source", tmp_path / "target"
    for file in files:
        file.write_text("a ferry\na bridge\n")
    references = []
    options = {"parallel": files, "plant_in_reference": references.append}
    streamed = result_of("tiny:llama", "translations_match", memory=TIGHT, **options)
    assert streamed.verdict == "pass"
    in_memory = result_of("tiny:llama", "translations_match", **options)
    assert streamed.details["translation"] == in_memory.details["translation"]
    assert references[0].progress.count == 1


@pytest.mark.parametrize("damage", ["missing", "cut off", None])
def test_files_that_cannot_be_streamed_are_refused_before_any_request(damage, tiny_folder, tmp_path):
    folder = tmp_path / "sharded"
    load(tiny_folder(), "cpu", "float32").save_pretrained(folder, max_shard_size="200KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    if damage == "missing":
        shard.unlink()
    elif damage:
        shard.write_bytes(shard.read_bytes()[:-100])
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        error = session_of(url, reference=str(folder), dtype=None, memory=200_000 if damage else 1000).error
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (shard.name if damage else "--memory is too small") in error
