"""The report in real Chromium, offline. Any request, console error or dialog fails a test."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect

import browsing
from inferdiff.core.results import read_results
from inferdiff.report.html import write_report
from inferdiff.report.summary import Summary
from records import ROOT, a_result
from reporting import DIAGNOSIS, HOSTILE, KNOWN, finding, generation, on, tokens

CELLS = "#matrix td[data-n]:not([data-faded]):visible"
PHONE = {"width": 360, "height": 740}
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not browsing.find_chromium():
        end = pytest.fail if os.environ.get("INFERDIFF_REQUIRE_ENGINES") else pytest.skip
        end("Chromium is not on PATH.")
    with browsing.chromium() as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    pages, trouble = [], []

    def open_report(results, anchor="", **settings):
        address = write_report(Summary(results), tmp_path).as_uri()
        pages.append(page := browser.new_page(offline=True, **settings))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.message))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith((address, "data:")) or trouble.append(sent.url))
        page.goto(address + anchor)
        return page

    open_report.trouble = trouble
    yield open_report
    for page in pages:
        page.close()
    assert not trouble


def sweep(models=12):
    results = []
    for number in range(models):
        model = {"model": f"tiny:m{number:04}"}
        results += [
            finding(check="beams", known=KNOWN, accepted=True, **model)
            if number == 3
            else a_result(check="beams", **model),
            finding(check="cache", reason=f"Fault {number}.", **model)
            if number % 2
            else a_result(check="cache", **model),
            a_result(suite="attention", check="flash", paths=["a fused kernel"], **model),
            a_result(suite="attention", check="cudnn", verdict="not-run", reason="it needs CUDA", **model),
        ]
    return on(2, *results, profile="sweep")


def test_the_first_screen_has_the_four_answers(show):
    before = on(1, a_result(model="tiny:m0001", check="cache"), environment={"transformers": "5.0"})
    page = show(before + sweep(), viewport={"width": 1280, "height": 800})
    for selector, text in (
        ("h1", "Not ready to ship"),
        ("#broken", "Fault 1."),
        ("#news", "1 new"),
        ("#news", "transformers 5.0 → 5.1"),
        ("#gaps", "it needs CUDA"),
    ):
        expect(page.locator(selector)).to_contain_text(text)
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    page.select_option("[name=verdict]", "new")
    expect(page.locator(CELLS)).to_have_count(1)


def test_filters(show):
    page = show(sweep())
    expect(page.locator(CELLS)).to_have_count(36)
    expect(page.locator("th[data-name='attention/cudnn']")).to_be_hidden()
    page.select_option("[name=verdict]", label="findings")
    expect(page.locator(CELLS)).to_have_count(7)
    expect(page.locator("#matrix tbody tr:visible")).to_have_count(6)
    page.fill("[name=words]", "M0003 beam")
    expect(page.locator(CELLS)).to_have_class(["accepted"])
    page.select_option("[name=suite]", "attention")
    expect(page.locator("#filters output")).to_have_text("No result matches")
    page.fill("[name=words]", "")
    page.select_option("[name=verdict]", "not-run")
    expect(page.locator(CELLS)).to_have_count(12)


def test_filters_of_one_model(show):
    page = show([a_result(check=check, dtype=dtype) for check in "abc" for dtype in ("float32", "float16")])
    page.select_option("[name=dtype]", "float16")
    expect(page.locator(CELLS)).to_have_count(3)
    expect(page.locator("#matrix thead th:visible")).to_have_text(["Check", "float16"])


def test_filters_reach_rows_that_are_not_shown_yet(show):
    page = show([a_result(model=f"m{number:04}", check=f"c{check}") for number in range(300) for check in range(40)])
    rows = page.locator("#matrix tbody tr:not([hidden])")
    shown = rows.count()
    assert shown < 150
    page.click("#more")
    expect(rows).to_have_count(2 * shown)
    page.fill("[name=words]", "m0299")
    expect(rows).to_have_count(1)
    rows.locator("td").last.click()
    expect(page.locator("dialog")).to_contain_text("decoding/c39: passm0299")


def test_links_lead_to_a_finding(show):
    page = show(sweep())
    entry = page.locator(".finding", has_text="Fault 11.")
    expect(entry).not_to_have_attribute("open", "")
    for _ in range(2):  # the second time, the address is the same
        page.locator("tr", has_text="m0011").locator("td.diverged").click()
        expect(entry.get_by_text("link to this finding")).to_be_in_viewport()
        entry.locator("summary").first.click()
    again = show(sweep(20), anchor=f"#{page.url.partition('#')[2]}")
    expect(again.locator(".finding:target strong", has_text="Fault 11.")).to_be_in_viewport()


def test_the_matrix_works_by_keyboard(show):
    page = show(sweep())
    page.focus("[name=suite]")
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("dialog")).to_contain_text("tiny:m0003")
    expect(page.locator("dialog")).to_contain_text("a fused kernel")
    for key in ("Escape", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".finding:target")).to_contain_text("Fault 3.")
    expect(page.locator(".finding:target > summary")).to_be_focused()


def test_outputs_stand_side_by_side(show):
    page = show([finding(diagnosis=DIAGNOSIS)])
    ours, theirs = page.locator(".sides > div").all()
    assert ours.bounding_box()["y"] == theirs.bounding_box()["y"]
    expect(page.locator(".sides .first-wrong")).to_have_text(["·of", "·cat"])
    expect(ours.locator(".loop")).to_have_count(4)
    expect(theirs.locator(".loop")).to_have_count(0)
    expect(theirs.locator(".top")).to_contain_text("rival·of··cat")
    ours.locator("[data-top]").nth(3).hover()
    expect(theirs.locator(".top")).to_contain_text("rival·of··down")
    theirs.locator(".first-wrong").press("ArrowRight")
    expect(theirs.locator(".top")).to_contain_text("rival·of··sat")
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True, True]


def test_texts_without_tokens_show_where_they_part(show):
    page = show([finding(details={"output": "the cassssssss", "expected": "the cat"})])
    expect(page.locator(".sides .first-wrong")).to_have_text(["s", "t"])
    assert "".join(page.locator(".sides .loop").all_inner_texts()) == "ssssssss"


def test_an_accepted_finding_is_shown_and_is_not_red(show):
    page = show([a_result(check="fine"), finding(known=KNOWN, accepted=True, diagnosis=DIAGNOSIS)])
    expect(page.locator("header")).to_have_class("good")
    expect(page.locator("#broken")).to_contain_text("diverged, accepted")
    expect(page.locator(".bad, .diverged")).to_have_count(0)
    page.click("#broken a")
    expect(page.get_by_text(KNOWN["workaround"])).to_be_visible()
    expect(page.locator("img.plot[src]")).to_have_count(2)


def test_users_text_stays_text(show):
    text = f"{HOSTILE} $\\frac{{ <!-- <script> \ud800"
    named = dict.fromkeys(("model", "reason", "promise", "hint", "engine", "dtype", "check"), text)
    diagnosis = DIAGNOSIS | {"module": text, "needs": text, "output": tokens("a", text)}
    diagnosis["by_layer"] = [{"module": text, "multiple": 99}]
    details = dict.fromkeys(("call", "prompt", "traceback", "stderr", "caveat"), text)
    wrong = finding(diagnosis=diagnosis, details=details, known=dict.fromkeys(KNOWN, text), **named)
    wrong.repro, wrong.bug_report = text, "javascript:alert(1)"
    rungs = [generation(HOSTILE * 3, width) for width in (1, 5)]
    ladder = a_result(check="beam_ladder", reason=HOSTILE, notes=[text], generations=rungs)
    page = show(on(1, a_result(**named)) + on(2, wrong, ladder, environment={text: text}, warnings=[text]))
    page.click("td.pass")
    assert page.locator("dialog strong").text_content() == HOSTILE
    assert page.locator(".finding dd samp").text_content().startswith(HOSTILE)
    expect(page.locator(".top samp").first).to_contain_text("</script></samp><img·src=x")
    expect(page.locator("img:not(.plot), [onerror], a[href^=javascript]")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")


def test_the_policy_runs_no_other_script(show):
    page = show([a_result()])
    with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
    show.trouble.clear()


def test_light_and_dark(show):
    page = show([a_result()], color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.parametrize("results", [lambda: read_results(ROOT / "tests/stored/format-1")[0], sweep])
def test_nothing_is_wider_than_a_phone(results, show):
    page = show([finding(check="x" * 80, model="a/" * 60, diagnosis=DIAGNOSIS), *results()], viewport=PHONE)
    page.evaluate("document.querySelectorAll('details').forEach((each) => { each.open = true })")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_phone_shows_whole_tables(show):
    figures = {name: {"value": 0.1, "low": 0.05, "high": 0.2, "documents": 12} for name in ("kl", "kl99", "flips")}
    loss = a_result(suite="quantization", check="loss_on_text", details={"loss": {"figures": figures, "bytes": 1000}})
    page = show([loss, *read_results(ROOT / "tests/stored/format-1")[0]], viewport=PHONE)
    page.evaluate("document.querySelectorAll('details').forEach((each) => { each.open = true })")
    widths = page.locator("table:not(.wide)").evaluate_all("all => all.map((each) => each.scrollWidth)")
    assert len(widths) > 3
    assert max(widths) <= PHONE["width"]


@pytest.mark.parametrize("other", ["a b ", "a  b", "a\u00a0b", "a\u200b b", "a b\r"])
def test_texts_that_differ_only_in_white_space_look_different(other, show):
    findings = [finding(check=name, details={"prompt": text}) for name, text in (("one", "a b"), ("two", other))]
    page = show([*findings, a_result(generations=[generation(other)])])
    plain, marked = page.locator(".finding dd samp").all()
    assert (plain.text_content(), marked.text_content()) == ("a b", other)
    assert plain.locator("[data-sign]").count() == 0
    assert marked.locator("[data-sign]").first.evaluate("each => getComputedStyle(each, '::before').content") != "none"
    page.locator("#matrix td.pass").click()
    expect(page.locator("#cell [data-sign]").first).to_be_attached()


def test_without_scripts_the_findings_and_the_matrix_remain(show):
    page = show(sweep(), java_script_enabled=False)
    expect(page.locator(".finding").first).to_contain_text("Fault 1.")
    expect(page.locator(CELLS)).to_have_count(48)


def with_files(folder, result, script):
    (folder / "repro").mkdir(exist_ok=True)
    result.repro, result.bug_report = f"repro/{result.check}.py", f"repro/{result.check}.md"
    (folder / result.repro).write_text(script)
    (folder / result.bug_report).write_text(f"# Bug\n{script}")
    return result


def test_the_page_holds_its_scripts_and_copies_them(show, tmp_path):
    script = f"print({HOSTILE!r})\n# </script> \u00e9\n"
    page = show([with_files(tmp_path, finding(), script)], permissions=["clipboard-read", "clipboard-write"])
    shutil.rmtree(tmp_path / "repro")
    for label, text in (("Script", script), ("Bug report", f"# Bug\n{script}")):
        file = page.locator(".finding .file", has=page.get_by_text(label, exact=True))
        file.get_by_role("button", name="Copy").click()
        expect(file.locator("output")).to_have_text("Copied.")
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_a_result_cannot_put_just_any_file_into_the_page(show, tmp_path):
    (tmp_path / "secret.py").write_text("my password")
    page = show([finding(repro="secret.py")])
    expect(page.locator(".finding .file")).to_contain_text("It needs inferdiff")
    assert "my password" not in page.content()


def test_a_cell_opens_its_own_check(show, tmp_path):
    both = [finding(check=name, known=KNOWN, reason=f"The {name} is off.") for name in ("first", "second")]
    page = show([with_files(tmp_path, each, f"print('{each.check}')") for each in both])
    page.locator(CELLS).nth(1).click()
    expect(page.locator("#cell")).to_contain_text("The second is off.")
    page.locator("#cell .file summary strong").first.click()
    expect(page.locator("#cell .file pre").first).to_have_text("print('second')")


def test_a_merged_report_names_each_findings_run(show):
    page = show(on(1, finding(model="a"), host="first") + on(2, finding(model="b", reason="Other."), host="second"))
    expect(page.locator(".finding .run")).to_have_text([re.compile("first, run-1"), re.compile("second, run-2")])


def test_a_check_that_was_not_rerun_has_not_recovered(show):
    page = show(on(1, finding(check="beams"), a_result()) + on(2, a_result()))
    expect(page.get_by_alt_text("Failed checks")).to_have_attribute("alt", "Failed checks, run by run: 1, 1")
    expect(page.get_by_text("1 (1 not rechecked)")).to_have_count(1)


def test_a_finding_shows_its_whole_batch_and_one_size(show):
    request = {"method": "generate", "arguments": {"prompts": [[5, 6, 7], [8]]}, "row": 1}
    wrong = finding(request=request, details={"batch": ["abc", "d"]}, multiples={"logits/worst": 12345.0})
    page = show([wrong])
    expect(page.locator(".batch tbody tr")).to_have_text([re.compile("abc.*5 6 7"), re.compile("the wrong one.*8")])
    assert not re.search("12,?345|12,?000", page.locator("body").inner_text())


def test_a_phone_shows_the_gaps_on_its_first_screen(show):
    page = show(sweep(), viewport=PHONE)
    expect(page.locator("#uncovered")).to_contain_text("12 checks that did not run")
    for selector in ("h1", "#uncovered", "#gaps h2"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)


def test_a_pass_states_its_coverage(show):
    page = show(on(1, a_result(), no_check={"transformers": ["serving"]}))
    expect(page.locator("#coverage")).to_contain_text(re.compile(r"Checked.*decoding.*Not selected.*attention", re.S))
    expect(page.locator("#coverage")).to_contain_text("serving (needs a server)")


def test_loss_figures_are_explained(show):
    figures = {"kl": {"value": 0.1, "low": 0.05, "high": 0.2, "documents": 12, "budget": None}}
    page = show(
        [a_result(suite="quantization", check="loss_on_text", details={"loss": {"figures": figures, "bytes": 1000}})]
    )
    for text in ("0 is no change", "Typical: 0.001 in 8 bits", "--budget kl=0.1"):
        expect(page.locator("#meanings")).to_contain_text(text)
