"""The manual's links, and its lists of what the code has."""

import re

import pytest
from pages import FENCE, PAGES, ROOT, anchors, name_of


def links(page):
    """Each relative link's file and anchor."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def variables_in(text):
    return set(re.findall(r"GRADWIRE_[A-Z_]*[A-Z]", text))


def variables_of_the_code():
    sources = [*ROOT.glob("python/**/*.py")]
    for folder in ("capi", "core", "kvstore"):
        sources += [path for path in (ROOT / folder).rglob("*.go") if not path.name.endswith("_test.go")]
    return variables_in(" ".join(re.findall(r'"GRADWIRE_\w+"', "".join(path.read_text() for path in sources))))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path.read_text()), f"{name_of(path)} has no #{anchor}"


def test_the_readme_links_every_page():
    assert set(ROOT.glob("docs/*.md")) - {path for path, _ in links(ROOT / "README.md")} == set()


def test_the_table_of_settings_has_exactly_the_variables_that_the_code_reads():
    section = (ROOT / "docs/hosts.md").read_text().partition("\n## Settings\n")[2].partition("\n## ")[0]
    assert variables_in(" ".join(re.findall(r"^\|([^|]*)", section, re.M))) == variables_of_the_code()


def test_every_variable_in_the_manual_exists():
    known = variables_of_the_code() | variables_in((ROOT / "Makefile").read_text())
    assert variables_in("\n".join(page.read_text() for page in PAGES)) - known == set()


def test_every_make_target_and_example_in_the_manual_exists():
    manual = "\n".join(page.read_text() for page in PAGES)
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    commands = "\n".join(re.findall(r"`([^`\n]+)`", manual) + [match["text"] for match in FENCE.finditer(manual)])
    assert set(re.findall(r"^make ([a-z-]+)", commands, re.M)) - set(targets) == set()
    assert [path for path in re.findall(r"\bexamples/[\w/.-]*\w", commands) if not (ROOT / path).exists()] == []
