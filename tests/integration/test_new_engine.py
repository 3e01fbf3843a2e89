"""A new engine is one folder and one line of the registry. A new kind of call needs no edit in shared code either."""

import filecmp
import json
import os
import shlex
import shutil

import pytest

from inferdiff.models.files import resolve
from records import ROOT, python, stored
from reproducing import command_in, require_readable, shell_exits

BATCH = "padded_batch_equals_alone"


@pytest.fixture
def home(tmp_path):
    """Holds a copy of the package with the toy engine, the library that it drives, and a model in its format."""
    package = shutil.copytree(ROOT / "src/inferdiff", tmp_path / "inferdiff")
    for folder in ("suites", "fixtures"):
        shutil.copytree(ROOT / folder, package / folder)
    shutil.copytree(ROOT / "tests/toy_engine", package / "engines/toy")
    replace(package / "engines/registry.py", "server.plugin:Server\n", "server.plugin:Server\ntoy.plugin:Toy\n")
    shutil.copytree(ROOT / "examples/numpy-llama/src/numpy_llama", tmp_path / "library/numpy_llama")
    shutil.make_archive(tmp_path / "model", "zip", resolve("tiny:llama", tmp_path / "tiny").folder)
    return tmp_path


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def run(home, *arguments):
    return python(*arguments, cwd=home, env=os.environ | {"PYTHONPATH": str(home / "library")})


def test_it_gets_checks_shrinking_and_a_script(home):
    library = home / "library/numpy_llama/engine.py"
    healthy = library.read_text()
    replace(
        library, "& cache.real[:, None, :]", "& np.ones_like(cache.real)[:, None, :]"
    )  # tokens now attend to padding
    flags = ("--device", "cpu", "--diagnose", "600", "--out", "out")
    checked = run(home, "-m", "inferdiff", "compare", "tiny:llama", "model.zip", *flags)
    assert checked.returncode == 1, checked.stdout + checked.stderr
    results = {result["check"]: result for result in stored(home / "out")}
    assert {result["engine"] for result in results.values()} == {"toy"}
    assert (
        results["prompts_match_the_reference"]["verdict"] == results["metadata_match_the_original"]["verdict"] == "pass"
    )
    assert [check for check, result in results.items() if result["verdict"] == "diverged"] == [BATCH]
    assert sorted(map(len, results[BATCH]["input"]["prompts"])) == [1, 2]

    script = home / "out" / results[BATCH]["repro"]
    require_readable(script)
    command = f"cd {shlex.quote(str(home))} && PYTHONPATH=$PYTHONPATH:library {command_in(checked.stdout)}"
    shell_exits(1, command)
    library.write_text(healthy)
    shell_exits(0, command)


EMBEDDING = "batched_embedding_equals_alone"
EMBED_IN_THE_LIBRARY = """
    def embed(self, prompts):
        width = max(map(len, prompts))
        padded = [prompt + [prompt[0]] * (width - len(prompt)) for prompt in prompts]
        return list(self.weights["model.embed_tokens.weight"][np.array(padded)].max(axis=1))

    def score("""
EMBED_IN_THE_ENGINE = """
    def embed(self, prompts):
        with engine_call("Embedding"):
            return self._model.embed(prompts)

    def generate("""
REPLAY = "import inferdiff, json, sys; sys.exit(inferdiff.replay(json.loads(sys.argv[1])))"


@pytest.fixture
def with_embed(home):
    """Adds the call, its promise, its check, the engine's method, its capability and its template."""
    package, toy = home / "inferdiff", ROOT / "tests/toy_call"
    shutil.copy(toy / "call.py", package / "core/calls/embed.py")
    shutil.copy(toy / "promise.py", package / "checks/embedding.py")
    shutil.copy(toy / "embed.py.j2", package / "engines/toy/script")
    with (package / "suites/test_decoding.py").open("a") as suite:
        suite.write((toy / "check.py").read_text())
    replace(package / "engines/capabilities.py", "CAPABILITIES = {", 'CAPABILITIES = {"embed": "It embeds prompts.",')
    replace(package / "engines/toy/plugin.py", "weights batches", "weights batches embed")
    replace(package / "engines/toy/engine.py", "\n    def generate(", EMBED_IN_THE_ENGINE)
    replace(home / "library/numpy_llama/engine.py", "\n    def score(", EMBED_IN_THE_LIBRARY)
    for folder in ("runner", "plugin", "diagnose", "report"):
        files = [str(path.relative_to(package)) for path in (package / folder).rglob("*.py")]
        assert filecmp.cmpfiles(package, ROOT / "src/inferdiff", files, shallow=False)[0] == files
    return home


def compare(home, *flags):
    ran = run(home, "-m", "inferdiff", "compare", "tiny:llama", "model.zip", "--device", "cpu", "--out", "out", *flags)
    return ran, {result["check"]: result for result in stored(home / "out")}


def test_a_new_kind_of_call_gets_a_verdict_shrinking_replay_and_a_script(with_embed):
    home = with_embed
    library = home / "library/numpy_llama/engine.py"
    healthy = library.read_text()
    replace(library, "[prompt[0]] *", "[0] *")  # the padding now shows in the vector
    ran, results = compare(home, "--check", EMBEDDING, "--diagnose", "600")
    finding = results[EMBEDDING]
    assert (ran.returncode, finding["verdict"], finding["kind"]) == (1, "diverged", "embedding"), ran.stdout
    assert finding["request"]["method"] == "embed"
    assert sorted(map(len, finding["input"]["request"]["arguments"]["prompts"])) == [1, 2]

    require_readable(home / "out" / finding["repro"])
    command = f"cd {shlex.quote(str(home))} && PYTHONPATH=$PYTHONPATH:library {command_in(ran.stdout)}"
    shell_exits(1, command)
    assert run(home, "-c", REPLAY, json.dumps(finding)).returncode == 1
    library.write_text(healthy)
    shell_exits(0, command)
    assert run(home, "-c", REPLAY, json.dumps(finding)).returncode == 0


def test_minutes_plan_with_the_cost_that_a_new_check_declares(with_embed):
    ran, results = compare(with_embed, "--minutes", "10")
    assert (ran.returncode, results[EMBEDDING]["verdict"]) == (0, "pass"), ran.stdout
    assert results[EMBEDDING]["compared"] == [{"what": "results of calls", "against": "the engine itself", "count": 3}]

    replace(with_embed / "inferdiff/suites/test_decoding.py", "@costs(1)\n", "@costs(1e9)\n")
    _, results = compare(with_embed, "--minutes", "10")
    assert (results[EMBEDDING]["verdict"], results[EMBEDDING]["kind"]) == ("not-run", "no-time")
