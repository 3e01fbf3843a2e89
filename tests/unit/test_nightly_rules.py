"""What makes a night red, and what the nights after it make of that. Stored results stand for what pytest found."""

import copy
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from inferdiff.cli import main
from inferdiff.cli.nightly import job as nightly_job
from inferdiff.cli.nightly import rules as nightly_rules
from inferdiff.cli.nightly import running as nightly_running
from inferdiff.cli.nightly.folders import NIGHTS
from inferdiff.cli.nightly.parts import Part, plan_parts
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.engines.plugin import EnginePlugin
from inferdiff.report import html
from inferdiff.report.summary import BLOCKED
from inferdiff.runner.earlier import key_of
from inferdiff.runner.preflight import why_no_check
from records import READERS, a_result, stored
from reporting import HOSTILE, finding

TIE = "a tie within the noise floor decided the search"


def other(**changes):
    return a_result(check="other", **changes)


def not_run(reason="the kernel never ran", **changes):
    return a_result(verdict="not-run", reason=reason, **changes)


class Nights:
    """Night N has seed N."""

    def __init__(self, out, monkeypatch):
        self.out, self.count, self.calls = out, 0, []
        monkeypatch.setattr(nightly_running.Runner, "run", lambda *call: self._run(*call))
        monkeypatch.setattr(nightly_job.signal, "signal", lambda *_: None)
        monkeypatch.setattr(html, "write_report", lambda summary, folder: folder / "index.html")
        monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def __call__(self, *results, again=None, cancelled=False, let_go=None):
        """``again`` is what the checks give under an earlier seed, if not the same."""
        self.count += 1
        self._given, self._cancelled, self.calls = {True: results, False: again or results}, cancelled, []
        arguments = ["--device=cpu", "--engine=transformers", f"--out={self.out}", f"--seed={self.count}"]
        return main(["nightly", *arguments] + [f"--let-go={let_go}"] * (let_go is not None))

    def _run(self, runner, part, seed, name):
        self.calls.append((seed, list(part.checks)))
        runner.stopped = self._cancelled
        (self.out / "parts" / name).mkdir(parents=True)
        results = copy.deepcopy(self._given[seed == self.count])
        for result in results:
            result.run = {"id": name, "seed": seed}
        return [*results, *[nightly_running.blocked(part, nightly_running.STOPPED)] * self._cancelled]

    @property
    def summary(self):
        return (self.out / "summary.md").read_text()


@pytest.fixture(autouse=True)
def _without_the_suites(monkeypatch):
    """Their declarations can only be read by importing them, and with them torch."""
    monkeypatch.setattr(nightly_job.declarations, "readers", lambda: READERS)


@pytest.fixture
def night(tmp_path, monkeypatch):
    return Nights(tmp_path / "out", monkeypatch)


def test_only_a_finding_that_is_not_accepted_is_red(night):
    assert night(finding(accepted=True), other(), not_run(check="never")) == 0
    assert night(finding(), other(), not_run(check="never")) == 1


def test_new_findings_come_first(night, capsys):
    old = [finding(check=f"old{number}") for number in range(40)]
    night(*old, a_result(check="young"))
    capsys.readouterr()
    night(*old, finding(check="young"))
    for text in (night.summary, night.summary.partition("```text")[2], capsys.readouterr().out):
        assert re.search(r"decoding/(\w+)", text)[1] == "young"


@pytest.mark.parametrize("left", [[], [not_run()], [not_run(kind="not-applicable")]], ids=["gone", "not run", "n/a"])
def test_a_lost_check_is_red_until_it_runs_again(night, left):
    assert night(a_result(), other()) == 0
    assert {night(*left, other()) for _ in range(NIGHTS + 2)} == {2}
    assert "decoding/a_check  tiny:llama  transformers  cpu float32\n    it last passed on " in night.summary
    errors = ElementTree.parse(night.out / "junit.xml").findall(".//*[error]")
    assert [case.get("name") for case in errors] == ["a_check cpu float32", "run"]
    assert main(["report", str(night.out)]) == 2
    assert night(a_result(), other()) == 0


def test_the_user_lets_a_lost_check_go(night):
    night(finding(), other(), other(model="tiny:t5"))
    assert [night(other(), let_go=words) for words in ("", "mamba", "other tiny:t5")] == [2, 2, 2]
    assert "You let go of 1 lost check: decoding/other  tiny:t5" in night.summary
    assert "it last diverged on" in night.summary
    assert [night(other(), let_go="all"), night(other())] == [0, 0]
    assert "a_check" not in night.summary
    assert [night(a_result(), let_go="a_check"), night(other())] == [2, 2]  # it ran, so it was not lost


def test_a_check_that_met_a_tie_runs_again_under_its_last_seed(night):
    night(a_result(), other())
    for _ in range(2):
        assert night(not_run(TIE), other(), again=[a_result(), finding(check="other")]) == 0
        assert night.calls[1:] == [(1, ["decoding/a_check"])]
    [repeated, _] = stored(night.out)
    assert (repeated["verdict"], repeated["run"]["seed"], TIE in repeated["notes"][0]) == ("pass", 1, True)
    assert night(not_run(TIE), other()) == 2


def test_a_finding_is_fixed_only_if_its_seed_passes_too(night):
    mended = a_result(details={"replayed": [finding().input]})
    night(finding())
    assert night(mended, again=[finding()]) == 1
    assert "1 still failing" in night.summary
    assert night(mended, again=[nightly_running.blocked(Part("transformers", [], "cpu"), "pytest died")]) == 2
    assert "0 fixed" in night.summary
    assert night(mended) == 0
    assert "1 fixed" in night.summary
    assert night.calls[1][0] == 1


def test_a_cancelled_night_is_no_baseline(night):
    night(a_result(), other())
    assert night(finding(), cancelled=True, let_go="all") == 1
    assert "Lost" not in night.summary
    assert night(finding()) == 1
    assert "1 new" in night.summary
    assert "1 check that ran before did not run" in night.summary


def test_a_crashed_night_hides_no_finding_and_no_loss(night):
    night(finding(), other())
    assert night(nightly_running.blocked(Part("transformers", [], "cpu"), "pytest died")) == 2
    assert night(a_result(details={"replayed": [finding().input]})) == 2
    assert "1 fixed" in night.summary
    assert "1 check that ran before did not run" in night.summary


def test_the_state_is_bounded_and_keeps_the_first_failure(night):
    sizes = []
    for _ in range(NIGHTS + 4):
        night(finding(), other())
        history = (night.out / "state/history.jsonl").read_text().splitlines()
        sizes.append((len(history), len(list(night.out.rglob("*")))))
    assert len(set(sizes[-3:])) == 1
    assert '"seed": 1,' in history[0]


def test_the_summary_is_small_and_holds_no_markup_of_the_user(night):
    long = HOSTILE + "\n```\n# title @someone ![](x) " + "\U000e0001" * 20_000
    names = [f"{number}{long}" for number in range(40)]
    night(*(a_result(model=name) for name in names))
    failing = [finding(check=name, reason=name) for name in names]
    night(*failing, *(not_run(name, model=name) for name in names[:20]), let_go=long)
    assert len(night.summary.encode()) < 1 << 20
    page = MarkdownIt("commonmark").enable("table").render(night.summary)
    assert "someone" not in re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL)


def test_damaged_state_and_other_peoples_folders_are_refused(night, tmp_path, capsys):
    night(a_result())
    with (night.out / "state/history.jsonl").open("a") as file:
        file.write('{"format": 1, "sui')
    assert night(a_result()) == 2
    assert "history.jsonl is cut off. Restore that file" in capsys.readouterr().err
    night.out = tmp_path / "mine"
    (night.out / "parts").mkdir(parents=True)
    assert night(a_result()) == 2
    assert [path.name for path in night.out.iterdir()] == ["parts"]


def parts(**options):
    return {part.name: part for part in plan_parts(Options(**{"device": "cuda"} | options))}


def test_each_build_is_one_part_with_its_worker(monkeypatch):
    monkeypatch.setattr(EnginePlugin, "is_installed", lambda plugin: plugin.name == "ctranslate2")
    assert {name: (part.device, part.workers) for name, part in parts().items()} == {
        "transformers": ("cuda", []),
        "llamacpp": ("cpu", ["llamacpp"]),
        "llamacpp-cuda": ("cuda", ["llamacpp-cuda"]),
        "gptqmodel": ("cuda", ["gptqmodel"]),
        "autogptq": ("cuda", ["gptqmodel", "autogptq"]),
        "ctranslate2": ("cuda", []),
    }
    assert [*parts(device="cpu", engines=["llamacpp", "ctranslate2"])] == ["llamacpp", "ctranslate2"]
    monkeypatch.setattr(EnginePlugin, "is_installed", lambda plugin: False)
    assert parts()["ctranslate2-flash"].workers == ["ctranslate2-flash"]


FLASH = "prefill_equals_eager[flash]"


def run_ctranslate2(monkeypatch, device, pinned):
    """The results of the part, and its runs of pytest. ``pinned`` is what the run in 4.3.1 gives."""
    ours, runs = {"engine": "ctranslate2", "device": device, "dtype": "float16"}, []

    def run(runner, part, seed, name):
        runs.append((name, part.workers, list(part.checks), list(part.dtypes)))
        if part.worker:
            return [replace(each, **ours) for each in pinned[0]], pinned[1]
        return [other(**ours), not_run("no wheel has it", check=FLASH, **ours)], None

    monkeypatch.setattr(nightly_running.Runner, "_run", run)
    return nightly_running.Runner(None, []).run(parts(device=device)["ctranslate2"], 1, "ctranslate2"), runs


def test_the_old_release_of_ctranslate2_runs_only_flash_attention_and_no_check_is_lost(monkeypatch):
    results, runs = run_ctranslate2(monkeypatch, "cuda", ([a_result(check=FLASH)], None))
    assert runs == [
        ("ctranslate2", [], [], []),
        ("ctranslate2-flash", ["ctranslate2-flash"], [f"decoding/{FLASH}"], ["float16"]),
    ]
    assert [(each.check, each.verdict) for each in results] == [("other", "pass"), (FLASH, "pass")]
    all_in_the_old_release = {each.key: each for each in results}
    assert nightly_rules.with_losses(results, all_in_the_old_release) == results
    assert len(run_ctranslate2(monkeypatch, "cpu", None)[1]) == 1


@pytest.mark.parametrize(
    ("pinned", "said"), [(([], "it has no wheel"), "no wheel"), (([not_run("too new", check=FLASH)], None), "too new")]
)
def test_flash_attention_that_cannot_run_is_red_beside_the_other_verdicts(pinned, said, monkeypatch):
    (ran, _, blocked), _ = run_ctranslate2(monkeypatch, "cuda", pinned)
    assert (ran.verdict, blocked.kind, said in blocked.reason) == ("pass", BLOCKED, True)


def test_arguments_narrow_the_parts():
    assert [*parts(models=["tiny:mixtral"])] == ["transformers"]
    assert parts(models=["tiny:t5", "tiny:gpt2"])["ctranslate2"].models == ["tiny:t5"]
    assert parts(models=["tiny:t5", "tiny:gpt2"], engines=["ctranslate2"])["ctranslate2"].models == [
        "tiny:t5",
        "tiny:gpt2",
    ]
    assert parts(engines=["ctranslate2"])["ctranslate2"].models == ["tiny:llama", "tiny:t5"]
    assert [*parts(dtypes=["bfloat16", "int8"])] == ["transformers", "ctranslate2"]
    assert parts(dtypes=["bfloat16", "int8"])["transformers"].dtypes == ["bfloat16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"python": "python"}, "Name that one with --engine"),
        ({"engines": ["vlm"]}, "is no engine"),
        ({"models": ["tiny:bpe::q4_0"], "dtypes": ["float32"]}, "runs as float32"),
        ({"models": ["tiny:t5"], "engines": ["autogptq"]}, "is for --engine autogptq"),
        ({"models": ["tiny:t5", "tiny:bpe::q4_0"], "engines": ["transformers"]}, "for --engine llamacpp"),
    ],
)
def test_arguments_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        parts(**options)


@pytest.mark.parametrize("options", [{"checks": ["x"]}, {"suites": ["golden"]}, {"suites": ["translation"]}])
def test_a_part_without_a_selected_check_is_told_from_a_broken_one(options):
    assert why_no_check(Options(**options)).startswith(nightly_running._NOTHING_SELECTED)


def test_a_part_that_never_runs_what_it_is_for_is_red():
    ran = a_result(check="prompts_match_the_reference")
    refused = not_run("it needs an Ampere GPU", check="prefill_equals_eager[flash]")
    on_gpu, on_cpu = (parts(device=device)["ctranslate2"] for device in ("cuda", "cpu"))
    assert "Ampere" in nightly_running._idleness(on_gpu.purposes([ran.name]), [ran, refused])
    assert nightly_running._idleness(on_cpu.purposes([ran.name]), [ran, refused]) is None
    assert "is missing" in nightly_running._idleness(
        on_cpu.purposes([ran.name]), [not_run("it is missing", check=ran.check), other()]
    )


def test_a_file_that_was_stored_under_its_commonest_type_is_the_same_check():
    then, now = (a_result(model="small.gguf", engine="llamacpp", dtype=each) for each in ("q5_0", "q4_k_m"))
    assert nightly_rules.with_losses([now], nightly_rules.last_verdicts([then])) == [now]
    assert key_of(vars(then)) == key_of(vars(now)) != key_of(vars(now) | {"dtype": "float16"})
