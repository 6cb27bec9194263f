"""Reads the manual: its pages, their headings and their fenced blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
PAGES += [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
FENCE = re.compile(r"^ *(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<text>.*?)^ *(?P=fence) *$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    page: str
    anchor: str  # Of the heading above it.
    line: int
    language: str
    text: str

    @property
    def section(self):
        return f"{self.page}#{self.anchor}"

    def __str__(self):
        return f"{self.page}:{self.line}"

    def compile(self):
        """Tracebacks name the page and its line."""
        return compile("\n" * self.line + self.text, str(ROOT / self.page), "exec")


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors(markdown):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", markdown), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def blocks_of(page):
    markdown = page.read_text()
    for match in FENCE.finditer(markdown):
        above = markdown[: match.start()]
        yield Block(name_of(page), anchors(above)[-1], above.count("\n") + 1, match["language"], match["text"])


def by_section(blocks):
    sections = {}
    for block in blocks:
        sections.setdefault(block.section, []).append(block)
    return sections


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
