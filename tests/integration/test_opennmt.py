"""Models from OpenNMT-py, which have no original, in the current CTranslate2 and in the last with flash attention."""

import json

import numpy as np
import pytest

import converted
import opennmt
from causal import with_causal_encoder
from helpers import result_of, results_of, verdicts
from inferdiff import replay
from inferdiff.cli import main
from inferdiff.core.trace import Forced, Trace
from inferdiff.engines.ctranslate2.reference import PlainestPath
from inferdiff.engines.registry import CATALOG
from inferdiff.judge.floor import log_softmax, measure_floor
from inferdiff.models.ctranslate2.folder import Ct2Folder, precision_of
from inferdiff.worker.client import Worker
from records import stored
from reproducing import command_of, shell_exits

pytestmark = pytest.mark.slow

TRANSLATIONS = "translations_match_the_reference"
DECODING = ("cache_equals_no_cache[dynamic]", "padded_batch_equals_alone", "beam_scores_survive_rescoring")
FLASH = tuple(f"{check}_eager[flash]" for check in ("prefill_equals", "decoding_equals", "padding_equals"))
FLASH += ("translations_equal_eager[flash]",)
# A CPU has no flash attention, so there the option loads another folder into the real engine.
FLASH_LOADS = """
import ctranslate2

class Translator(real := ctranslate2.Translator):
    def __init__(self, folder, *more, flash_attention=False, **options):
        super().__init__({!r} if flash_attention else folder, *more, **options)

Translator.__init__.__doc__ = real.__init__.__doc__
ctranslate2.Translator = Translator
"""


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    return opennmt.train(tmp_path_factory.mktemp("opennmt"))


@pytest.fixture(scope="module")
def parallel(tmp_path_factory):
    return opennmt.write_sentences(tmp_path_factory.mktemp("sentences"), "devtest", 24)


@pytest.fixture
def old_python():
    return str(converted.worker("ctranslate2-flash"))


@pytest.fixture
def only_old_python(old_python, monkeypatch):
    """As if no CTranslate2 were installed beside inferdiff, so that 4.3.1 is the reference too."""
    monkeypatch.setattr(CATALOG["ctranslate2"], "is_installed", lambda: False)
    return old_python


def test_an_opennmt_model_translates_as_its_plainest_path(toys, parallel, tmp_path, capsys):
    model = toys["heads-of-16"]
    assert (
        main(["check", str(model), "--parallel", *map(str, parallel), "--device", "cpu", "--out", str(tmp_path)]) == 0
    )
    translated = {each["dtype"]: each for each in stored(tmp_path) if "translation" in each["details"]}
    assert translated.keys() >= {"float32", "int8"}
    assert all(side["chrf"] > 50 for each in translated.values() for side in each["details"]["translation"]["sides"])
    assert "chrF" in capsys.readouterr().out
    assert "chrF against your translations" in (tmp_path / "index.html").read_text()


def test_garbage_on_one_path_shows_in_the_verdict_and_in_chrf(toys, parallel, python_with):
    model = toys["heads-of-16"]
    fault = "tokens = [source[:1] * len(source) for source in tokens]"
    faulty = python_with(converted.WRAP.format("Translator.translate_batch", fault))
    result = result_of(model, "translations_match", parallel=parallel, python=faulty, dtype="int8")
    engine, reference = result.details["translation"]["sides"]
    assert result.verdict == "diverged"
    assert engine["chrf"] < reference["chrf"] - 20
    assert engine["degenerate"] > reference["degenerate"]
    assert replay(json.loads(result.to_line())) == 1


def test_each_toy_has_the_heads_and_positions_of_its_name(toys):
    marks = {"sinusoidal": "encodings", "relative": "relative_position_keys", "rotary": "rotary_dim"}
    for name in toys.keys() - {"heads-of-16"}:
        folder = Ct2Folder(toys[name])
        heads, width = folder._scalar("decoder/num_heads"), folder.variables["decoder/projection/weight"].shape[1]
        endings = {each.rpartition("/")[2] for each in [*folder.variables, *folder._aliases]}
        found = [kind for kind, mark in marks.items() if mark in endings] + ["alibi"] * int(
            folder._scalar("decoder/alibi")
        )
        assert (width / heads, found) == (64, [name])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", ["sinusoidal", "relative", *opennmt.GENERATORS])
@pytest.mark.usefixtures("int8_overflows")
def test_it_gets_verdicts_where_there_is_only_the_release_with_flash_attention(
    name, dtype, toys, parallel, only_old_python
):
    checks = [*DECODING, *["beams_equal_slow_search"] * (dtype == "float32")]
    checks += [TRANSLATIONS] * (name in opennmt.TRANSLATORS)
    results = results_of(toys[name], *checks, python=only_old_python, dtype=dtype, parallel=parallel)
    assert verdicts(results) == dict.fromkeys(checks, "pass")
    assert {result.run["environment"]["ctranslate2"] for result in results.values()} == {"4.3.1"}


@pytest.mark.parametrize(
    ("name", "dtype", "interpreter"),
    [
        ("sinusoidal", "float32", "only_old_python"),
        ("relative", "int8", "only_old_python"),
        ("sinusoidal", "int8", "old_python"),
    ],
)
@pytest.mark.usefixtures("int8_overflows")
def test_a_causal_encoder_under_flash_attention_is_red(
    name, dtype, interpreter, toys, parallel, python_with, tmp_path, request
):
    def python(later):
        folder = with_causal_encoder(toys[name], tmp_path / str(later), later)
        return python_with(FLASH_LOADS.format(str(folder)), request.getfixturevalue(interpreter))

    options = {"dtype": dtype, "parallel": parallel, "diagnose": 0}
    results = results_of(toys[name], DECODING[0], *FLASH, python=python(-1e4), **options)
    assert verdicts(results) == {DECODING[0]: "pass"} | dict.fromkeys(FLASH, "diverged")
    assert "the fault is in the flash kernel" in results[FLASH[1]].hint
    command = command_of(results[FLASH[0]], tmp_path)
    shell_exits(1, command)

    healthy = python(0)  # the same changes to the folder, but no token is hidden
    assert verdicts(results_of(toys[name], *FLASH, python=healthy, **options)) == dict.fromkeys(FLASH, "pass")
    shell_exits(0, command)


@pytest.mark.parametrize(("model", "dtype"), [("t5", "float32"), ("t5", "int8"), ("relative", "float32")])
def test_the_old_releases_scores_make_the_reference_that_logits_make(
    model, dtype, toys, old_python, tiny_folder, tmp_path
):
    """T5 has a position bias, and a vocabulary of more tokens than the old release is asked about."""
    folder = toys.get(model) or converted.ctranslate2_of(tiny_folder(model), tmp_path / "ct2")
    trace = Trace((9, 8, 7, 6), tuple(range(4, 20)), Forced(16, prefix=(5,)), precision_of(dtype))
    whole = PlainestPath(folder, "cpu", dtype).rescore(trace)
    worker = Worker(old_python, 120)
    try:
        reference = worker.build("inferdiff.engines.ctranslate2.reference:PlainestPath", folder, "cpu", dtype)
        partial = reference.rescore(trace)
    finally:
        worker.close()
    truth = log_softmax(whole.truth)
    exact = np.column_stack([np.argsort(truth)[:, -30:], trace.tokens])
    ours, theirs = (np.take_along_axis(rows, exact, -1) for rows in (log_softmax(partial.truth), truth))
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert 0.5 < np.median(measure_floor(partial).token) / np.median(measure_floor(whole).token) < 2
