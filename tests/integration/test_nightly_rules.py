"""The variables that the nightly job gives to an engine."""

import converted
from inferdiff.cli.nightly import running as nightly_running
from inferdiff.cli.nightly.parts import plan_parts
from inferdiff.core.options import Options


def parts(**options):
    return {part.name: part for part in plan_parts(Options(**{"device": "cuda"} | options))}


def test_the_jobs_variables_keep_int8_from_overflowing_on_this_cpu(monkeypatch):
    for name in ("CT2_USE_MKL", "MKL_CBWR"):
        monkeypatch.delenv(name, raising=False)
    on_cpu = parts(device="cpu")
    assert nightly_running._variables(on_cpu["transformers"]) == {}
    for name, value in nightly_running._variables(on_cpu["ctranslate2"]).items():
        monkeypatch.setenv(name, value)
    assert not converted.int8_overflows()
