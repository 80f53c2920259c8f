"""The Python blocks of each page run in order, in one namespace and an empty folder."""

import re
from pathlib import Path

import pytest

import wirelap as wl
from tests import reference

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), namespace)


def test_the_reference_has_every_public_name_and_is_current():
    assert set(wl.__all__) <= set(reference.NAMES)
    assert [name for name, summary in reference.entries() if not summary] == []
    assert reference.PAGE.read_text() == reference.page(), "run python -m tests.reference"


def test_what_the_docs_and_examples_import_is_in_the_reference():
    imported = re.compile(r"^from wirelap\.(\S+) import (.*)", re.MULTILINE)
    for file in [*PAGES, *ROOT.glob("examples/**/*.py")]:
        for module, names in imported.findall(file.read_text()):
            for name in names.split(", "):
                assert any(f"{n}.".startswith(f"{module}.{name}.") for n in reference.NAMES), name


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
