"""A quick test cannot use, unnoticed, what a machine with only Python lacks."""

import shutil

import huggingface_hub
import pytest

from inferdiff.core.errors import UsageError
from inferdiff.engines.registry import RECIPES
from inferdiff.worker import environments
from inferdiff.worker.environments import Recipe
from records import ROOT


def test_no_compiler_conda_or_browser_is_on_the_path():
    programs = ("cc", "gcc", "g++", "clang", "micromamba", "conda", "chromium", "google-chrome", "ollama")
    assert [name for name in programs if shutil.which(name)] == []


def test_no_pinned_engine_is_there():
    assert [name for name, recipe in RECIPES.items() if environments.existing(name, recipe)] == []


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (RECIPES["ollama"], "needs micromamba"),
        (Recipe(None, pip=(("ctranslate2",),), borrows=("pip",)), "No matching distribution"),
    ],
    ids=["conda", "pip"],
)
def test_no_engine_can_be_set_up(recipe, cause):
    with pytest.raises(UsageError, match=cause):
        environments.set_up("engine", recipe)


def test_no_model_of_the_hub_is_cached_or_can_be_downloaded():
    assert huggingface_hub.is_offline_mode()
    with pytest.raises(huggingface_hub.errors.LocalEntryNotFoundError):
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")


@pytest.mark.parametrize("folder", ["quick", "unit"])
def test_a_test_that_skips_itself_fails(folder, pytester):
    pytester.makeconftest((ROOT / "tests" / folder / "conftest.py").read_text())
    pytester.makepyfile(
        """
        import shutil
        import pytest

        def test_that_needs_a_compiler():
            if not shutil.which("cc"):
                pytest.skip("no compiler")

        @pytest.mark.skipif(True, reason="it is for another operating system")
        def test_for_another_system():
            pass
        """
    )
    run = pytester.runpytest_subprocess("--disable-plugin-autoload", "-o", f"pythonpath='{ROOT / 'tests'}'")
    run.assert_outcomes(failed=1, skipped=1)
    assert "Move it to tests/integration" in run.stdout.str()
