"""What the docs point to exists: each relative link and anchor, and each source file and definition they name."""

import re

import pytest

from records import ROOT

PACKAGE = ROOT / "src/inferdiff"
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/**/*.md"),
    *ROOT.glob("examples/*/README.md"),
    ROOT / "reports/README.md",
    ROOT / "tests/stored/README.md",
]
SOURCE_FOLDERS = {"src", "suites", "fixtures", "tests", "benchmarks", "scripts", ".ci", ".github"}
PACKAGE_FOLDERS = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
NOT_OURS = {
    "tests/test_modeling_common.py",  # in transformers
    "models/",  # in a run's repro/
}


def prose_of(text):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", text)


def anchors_of(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page, text):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(text)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def defines(file, dotted_name):
    source = file.read_text()
    return all(re.search(rf"(?m)^ *(def|class) {name}\b", source) for name in dotted_name.split("."))


def missing_sources(page, text):
    """The paths in backticks that do not exist, and the scripts in commands. ``FILE:NAME`` names a definition."""
    in_backticks = re.findall(r"`([\w.]+/[\w./-]*)(?::([\w.]+))?`", prose_of(text))
    in_commands = re.findall(r"(?<![\w/])((?:scripts|benchmarks|tests)/[\w/]+(?:\.\w+)*)()", text)
    missing = []
    for path, name in dict.fromkeys(in_backticks + in_commands):
        folder = path.partition("/")[0]
        if path in NOT_OURS or folder not in SOURCE_FOLDERS | PACKAGE_FOLDERS:
            continue
        candidates = [base / path for base in (ROOT, PACKAGE, page.parent)]
        if not any(file.exists() and (not name or defines(file, name)) for file in candidates):
            missing.append(f"{path}:{name}" if name else path)
    return missing


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_all_that_a_page_points_to_exists(page):
    text = page.read_text()
    assert broken_links(page, text) + missing_sources(page, text) == []


@pytest.mark.parametrize("link", ["no-such-page.md", "docs/development.md#no-such-heading", "#no-such-heading"])
def test_a_broken_link_is_seen(link):
    assert broken_links(ROOT / "README.md", f"[text]({link})") == [link]


@pytest.mark.parametrize("name", ["core/no_such.py", "tests/no_such/", "core/recorder.py:Recorder.no_such"])
def test_a_missing_source_is_seen(name):
    assert name in missing_sources(ROOT / "README.md", f"See `{name}`.")
