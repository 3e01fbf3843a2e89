"""The rules of ownership in docs/development.md, each also tried on code that breaks it."""

import ast
import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from inferdiff.engines.registry import BUILT_IN
from records import ROOT

PACKAGE = ROOT / "src/inferdiff"
ALSO_A_PACKAGE = {
    "environment.py",
    "cli/doctor.py",
    "models/conversion.py",
    "models/ctranslate2/artifact.py",
    "models/logs.py",
    "runner/machine.py",
}
"""These name transformers or ctranslate2 as a distribution, to import it or read its version."""


def sources(*left_out):
    files = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in left_out]
    return {path: ast.parse(path.read_text()) for path in [*files, *(ROOT / "suites").glob("*.py")]}


def engine_names(tree, *, compared_only=False):
    """Any mention counts, since a name in a constant or a table can be compared with elsewhere."""
    within = [node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.Match | ast.Dict)]
    nodes = (node for each in (within if compared_only else [tree]) for node in ast.walk(each))
    return sorted({node.lineno for node in nodes if isinstance(node, ast.Constant) and node.value in BUILT_IN})


@functools.cache
def format_classes():
    """The subclasses of Artifact, and the readers that they are made of."""
    classes = {
        node.name: {ast.unparse(base) for base in node.bases}
        for tree in sources().values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }
    found = {"Artifact"}
    for _ in classes:
        found |= {name for name, bases in classes.items() if bases & found}
    return found.union(*(classes[name] for name in found))


def class_tests(tree, classes):
    def asks(node):
        if isinstance(node, ast.Call):
            return ast.unparse(node.func) in ("isinstance", "issubclass")
        return isinstance(node, ast.MatchClass) or (isinstance(node, ast.Compare) and "type(" in ast.unparse(node))

    def names(node):
        return {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}

    return [node.lineno for node in ast.walk(tree) if asks(node) and names(node) & classes]


def test_only_engines_know_an_engines_name():
    found = {
        str(path): lines
        for path, tree in sources("engines").items()
        if (lines := engine_names(tree, compared_only=any(map(path.match, ALSO_A_PACKAGE))))
    }
    assert found == {}


@pytest.mark.parametrize(
    "code",
    [
        'target.engine == "llamacpp"',
        'engine not in ("server", "exllama")',
        '{"ctranslate2": a}.get(engine)',
        'match engine:\n case "gptqmodel": pass',
    ],
)
def test_a_comparison_with_an_engines_name_is_seen(code):
    assert engine_names(ast.parse(code), compared_only=True)


def test_only_models_and_engines_ask_for_a_formats_class():
    classes = format_classes()
    found = {str(path): class_tests(tree, classes) for path, tree in sources("models", "engines").items()}
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    "code",
    [
        "isinstance(file, GgufFile)",
        "isinstance(file, str | files.ModelFiles)",
        "type(file) is QuantizedCheckpoint",
        "match file:\n case Ct2Folder(): pass",
    ],
)
def test_asking_for_a_formats_class_is_seen(code):
    assert class_tests(ast.parse(code), format_classes())


def records(tree):
    """The lines that call ``record`` on a check's evidence, or change its counts."""
    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr in ("record", "compared"))
    return [node.lineno for node in uses if ast.unparse(node.value).endswith("evidence")]


def test_no_suite_records_a_comparison_itself():
    found = {path.name: records(tree) for path, tree in sources().items() if path.parent.name == "suites"}
    assert {name: lines for name, lines in found.items() if lines} == {}


@pytest.mark.parametrize("code", ["judge.evidence.record(a, b)", "judge.evidence.compared[a, b] += 1"])
def test_a_record_in_a_suite_is_seen(code):
    assert records(ast.parse(code))


def process_starts(tree):
    """The lines that start a process other than with ``subprocess.run``, or import a way to."""

    def names(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            return set(".".join(dotted).split("."))
        if isinstance(node, ast.Attribute):
            return {node.attr, ast.unparse(node)}
        return set()

    starters = {"Popen", "multiprocessing", "ProcessPoolExecutor", "os.fork", "os.posix_spawn"}
    return [node.lineno for node in ast.walk(tree) if names(node) & starters]


def test_one_module_starts_child_processes():
    scripts = {path: ast.parse(path.read_text()) for path in (ROOT / "scripts").rglob("*.py")}
    starting = {path for path, tree in (sources() | scripts).items() if process_starts(tree)}
    runs_without_inferdiff = PACKAGE / "engines/vllm/build_for_cpu.py"
    assert starting - {runs_without_inferdiff} == {PACKAGE / "core/processes/child.py"}


@pytest.mark.parametrize(
    "code",
    ["subprocess.Popen(command)", "from subprocess import Popen", "from multiprocessing.pool import Pool", "os.fork()"],
)
def test_another_way_to_start_a_process_is_seen(code):
    assert process_starts(ast.parse(code))


def test_the_import_rules_refuse_a_cycle_within_a_package(tmp_path):
    """.ci/run checks the real source with the same rules."""
    shutil.copytree(PACKAGE, tmp_path / "inferdiff", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "inferdiff/judge/floor.py").open("a") as file:
        file.write("\ndef late():\n    from inferdiff.judge import rounding\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert "No import cycle BROKEN" in run.stdout
    assert "inferdiff.judge" in run.stdout
