"""The pages of the manual, taken apart."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("bench/README.md")])


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # Of the opening fence.
    language: str
    code: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def needs_gpu(self):
        return re.search(r"""["']cuda\b|\.cuda\b|\bcuda[A-Z_]""", self.code) is not None


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    fences = (token for token in parse(page) if token.type == "fence")
    return [Block(page, f.map[0] + 1, f.info.strip(), f.content) for f in fences]


def links(page):
    inline = (child for token in parse(page) for child in token.children or ())
    return [target for t in inline if (target := t.attrs.get("href") or t.attrs.get("src"))]


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens = parse(page)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
