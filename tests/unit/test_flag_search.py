"""Shrinking a launch command, with a rule in place of a server that says under which commands the fault shows."""

import itertools
import shlex

import pytest

from inferdiff.core.errors import Crash, DidNotStart, Finding
from inferdiff.diagnose.flag_search import FlagSearch
from inferdiff.diagnose.flags import fault_shows
from inferdiff.engines.commands import nearest_plain
from inferdiff.engines.server.programs import read_command

HARMLESS = "-c 4096 -np 2 -b 1024 -ub 256 -ngl 99 --temp 0.6 --metrics --mlock --no-webui --brand-new 3"


def command(flags):
    program, launch = read_command(["llama-server", "-m", "model.gguf", *shlex.split(flags)])
    return launch, program.changes(launch)


def names(launch):
    return {setting.name for setting in launch.settings}


def has_flash_attention(launch):
    return launch.value_of("--flash-attn") != "off"


def searched(flags, shows, *, plain_first=False):
    tried = []

    def noted(launch):
        tried.append(launch)
        return shows(launch)

    search = FlagSearch(*command(flags), noted)
    search.run(plain_first=plain_first)
    assert len(tried) == len(set(tried))
    return search.naming, tried


def culprits(naming):
    return {change.setting.name for change in naming.culprits}


def test_a_flag_that_changes_the_model_takes_three_starts():
    naming, tried = searched(f"{HARMLESS} --rope-freq-base 50000", lambda launch: "--rope-freq-base" in names(launch))
    assert (culprits(naming), len(tried)) == ({"--rope-freq-base"}, 3)
    assert str(naming.shortest) == "llama-server -m model.gguf -c 4096 --rope-freq-base 50000"
    assert str(tried[-1]) == f"llama-server -m model.gguf {HARMLESS}"


FLAGS = ["--batch-size", "--ubatch-size", "--gpu-layers", "--temp", "--mlock", "--brand-new"]


@pytest.mark.parametrize("needed", [*itertools.combinations(FLAGS, 1), *itertools.combinations(FLAGS, 2)], ids=" ".join)
def test_any_flag_or_pair_is_named_and_no_other(needed):
    def shows(launch):
        return names(launch) >= set(needed)

    naming, tried = searched(HARMLESS, shows)
    assert culprits(naming) == set(needed)
    assert names(naming.shortest) == {"--model", "--ctx-size", *needed}
    assert len(naming.mends) == 1
    assert not shows(command(HARMLESS)[0].changed(naming.mends))
    assert len(tried) <= 3 + 5 * len(needed)


def test_a_default_is_named_by_the_flag_that_switches_it_off():
    naming, _ = searched(HARMLESS, lambda launch: has_flash_attention(launch) and "--ubatch-size" in names(launch))
    assert culprits(naming) == {"--flash-attn", "--ubatch-size"}
    assert [mend.how for mend in naming.mends] == ["without -ub 256"]
    naming, _ = searched(HARMLESS, has_flash_attention)
    assert [change.what for change in naming.culprits] == ["flash attention, which is on by default"]
    assert [mend.how for mend in naming.mends] == ["with --flash-attn off"]


def test_a_flag_that_the_plain_run_has_too_is_named_if_the_fault_needs_it():
    naming, _ = searched(
        f"{HARMLESS} -fa off --jinja", lambda launch: "--mlock" in names(launch) and not has_flash_attention(launch)
    )
    assert culprits(naming) == {"--mlock", "--flash-attn"}
    assert str(naming.shortest) == "llama-server -m model.gguf -c 4096 --mlock -fa off"


def test_such_a_flag_is_not_named_if_the_server_only_needs_it_to_start():
    naming, _ = searched(
        f"{HARMLESS} -fa off", lambda launch: None if has_flash_attention(launch) else "--mlock" in names(launch)
    )
    assert culprits(naming) == {"--mlock"}
    assert str(naming.shortest).endswith("--mlock -fa off")


def test_two_flags_that_each_bring_the_fault_are_both_named():
    naming, _ = searched(HARMLESS, lambda launch: bool(names(launch) & {"--batch-size", "--mlock"}))
    assert culprits(naming) == {change.setting.name for change in naming.mends} == {"--batch-size", "--mlock"}


def test_a_flag_that_another_needs_only_to_start_is_not_named():
    def shows(launch):
        if "--brand-new" in names(launch) and not has_flash_attention(launch):
            return None
        return "--batch-size" in names(launch)

    naming, _ = searched(HARMLESS, shows)
    assert culprits(naming) == {"--batch-size"}


@pytest.mark.parametrize("plain_first", [False, True])
def test_a_fault_of_the_plain_run_names_no_flag(plain_first):
    naming, tried = searched(HARMLESS, lambda launch: True, plain_first=plain_first)
    assert (naming.is_in_the_plain_run, naming.culprits, naming.mends, naming.shortest) == (True, [], [], None)
    assert len(tried) == 1 or not plain_first


def test_a_fault_that_does_not_come_back_names_no_flag():
    naming, _ = searched(HARMLESS, lambda launch: False)
    assert (naming.comes_back, naming.culprits, naming.mends) == (False, [], [])


def test_a_command_without_a_verdict_is_never_called_right():
    naming, _ = searched(HARMLESS, lambda launch: "--mlock" in names(launch) or None)
    assert naming.mends == []


def test_a_command_that_crashes_or_ruins_the_model_is_never_called_right():
    others = [Finding("choice", ""), Finding("template", ""), Crash("died", ""), Finding("ruin", "")]
    assert [fault_shows(Finding("scores", ""), [other]) for other in others] == [True, False, None, None]


def plain_of(flags, error_of):
    def start(launch, purpose):
        if error := error_of(launch):
            raise DidNotStart(error)

    return nearest_plain(*command(flags), start)


def test_the_plain_run_keeps_the_model_and_its_context_and_nothing_else():
    plain = plain_of(f"{HARMLESS} -ctk q4_0 --rope-scale 2", lambda launch: None)
    assert plain.caveat is None
    assert "llama-server -m model.gguf -c 4096 --parallel 1 --flash-attn off --device none" in str(plain.launch)
    assert plain.launch.variables["LLAMA_GRAPH_REUSE_DISABLE"] == "1"
    assert not names(plain.launch) & {"--cache-type-k", "--rope-scale", "--brand-new", "--gpu-layers", "--temp"}


def test_a_plain_run_that_does_not_fit_gets_its_devices_back_and_says_so():
    plain = plain_of(HARMLESS, lambda launch: "--device" in names(launch) and "out of memory")
    assert "--gpu-layers" in names(plain.launch)
    assert not has_flash_attention(plain.launch)
    assert "keeps -ngl 99, the GPU" in plain.caveat
    assert "out of memory" in plain.caveat


def test_a_flag_that_an_old_release_lacks_is_all_that_its_plain_run_leaves_out():
    plain = plain_of(HARMLESS, lambda launch: "--no-repack" in names(launch) and "error: invalid argument: --no-repack")
    assert [change.feature for change in plain.kept] == ["repacked weights"]


def test_the_users_own_command_is_never_its_plain_run():
    typed, _ = command("-fa on")
    with pytest.raises(DidNotStart, match="only yours"):
        plain_of("-fa on", lambda launch: set(launch.settings) != set(typed.settings) and "only yours")


def test_a_command_that_only_lacks_the_samplers_and_logs_is_no_plain_run():
    with pytest.raises(DidNotStart, match="out of memory"):
        plain_of(HARMLESS, lambda launch: not has_flash_attention(launch) and "out of memory")


def test_a_plain_run_keeps_the_feature_that_the_server_says_it_requires():
    error = "quantized V cache requires flash_attn to be enabled"
    plain = plain_of(HARMLESS, lambda launch: not has_flash_attention(launch) and error)
    assert [change.feature for change in plain.kept] == ["flash attention"]
