"""A check knows no engine, and no other file knows the checks. Each rule is also tried on code that breaks it."""

import ast
import re

import pytest

from records import ROOT

PACKAGE = ROOT / "src/inferdiff"
SUITES = sorted((ROOT / "suites").glob("test_*.py"))
ENGINE_FOLDERS = {path.parent.name for path in PACKAGE.glob("engines/*/__init__.py")}
PAST_THE_RECORDER = {"bare_engine", "raw_engine", "dialect", "client"}
MIGRATIONS = PACKAGE / "core/migrations.py"
"""It knows the checks of earlier releases, since their results lack fields that it fills in."""


def places(rule, paths):
    lines = {str(path.relative_to(ROOT)): rule(ast.parse(path.read_text())) for path in paths}
    return {path: numbers for path, numbers in lines.items() if numbers}


def imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def imports_of_an_engine(tree):
    """A string counts too, since a worker imports what it is given by name."""
    pattern = re.compile(rf"inferdiff\.engines\.({'|'.join(ENGINE_FOLDERS)})\b")
    return [node.lineno for node in ast.walk(tree) if any(map(pattern.match, imported_modules(node)))]


def reaches_past_the_recorder(tree):
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node.lineno for node in attributes if node.attr in PAST_THE_RECORDER]


def check_names():
    names = {name for path in SUITES for name in re.findall(r"(?m)^def test_(\w+)", path.read_text())}
    return names - {"rope_switch"}  # it is a capability too


def names_of_checks(tree):
    pattern = re.compile(rf"(?<![a-z_])({'|'.join(check_names())})(?![a-z_])")
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return [node.lineno for node in strings if pattern.search(node.value)]


def test_no_check_imports_an_engines_folder():
    assert places(imports_of_an_engine, [*PACKAGE.glob("checks/**/*.py"), *SUITES]) == {}


@pytest.mark.parametrize("folder", ["runner", "plugin"])
def test_what_runs_the_checks_imports_no_engines_folder(folder):
    assert places(imports_of_an_engine, (PACKAGE / folder).rglob("*.py")) == {}


@pytest.mark.parametrize(
    "code",
    [
        "from inferdiff.engines.server.engine import ServerEngine",
        "from inferdiff.engines import llamacpp",
        "def late():\n    import inferdiff.engines.transformers.loading",
        'host.build("inferdiff.engines.transformers.config:LoadedConfig")',
    ],
)
def test_an_import_of_an_engines_folder_is_seen(code):
    assert imports_of_an_engine(ast.parse(code))


def test_no_check_reaches_past_the_recorder():
    assert places(reaches_past_the_recorder, [*PACKAGE.glob("checks/**/*.py"), *SUITES]) == {}


@pytest.mark.parametrize("code", ["judge.subject.bare_engine.chat(prompt)", "server.dialect.rules"])
def test_reaching_past_the_recorder_is_seen(code):
    assert reaches_past_the_recorder(ast.parse(code))


def test_no_other_file_lists_checks_by_name():
    assert places(names_of_checks, [path for path in PACKAGE.rglob("*.py") if path != MIGRATIONS]) == {}


@pytest.mark.parametrize(
    "code", ['COSTS = {"beam_ladder": 6}', 'result.name == "quantization/loss_on_text"', '"prefill_equals_eager[flex]"']
)
def test_the_name_of_a_check_is_seen(code):
    assert names_of_checks(ast.parse(code))
