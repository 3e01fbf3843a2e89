"""The check and the fault that docs/development.md shows work as they stand."""

import re
import shutil

import faults
from inferdiff.plugin import launch
from records import ROOT


def test_the_manuals_check_passes_and_catches_the_manuals_fault(tmp_path, monkeypatch):
    check_code, fault_code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/development.md").read_text())
    suites = tmp_path / "suites"
    suites.mkdir()
    shutil.copy(ROOT / "suites/conftest.py", suites)
    # The check is alone in its suite, so its own imports must do. pytest caches a suite's module by its name.
    (suites / "test_from_the_manual.py").write_text(check_code)
    monkeypatch.setattr(launch, "SUITES", suites)
    names = {"__name__": "faults.manual"}
    exec(fault_code, names)
    [fault] = [value for value in names.values() if isinstance(value, faults.Fault)]
    fault.options["suites"] = ["from_the_manual"]

    [healthy] = faults.run(fault, *fault.checks, healthy=True)
    assert healthy.verdict == "pass", healthy.reason
    faults.assert_caught(fault)
