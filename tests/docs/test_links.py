"""What the manual points to is there. Other sites are not visited."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from manual import PAGES, ROOT, anchors, links

PATH = re.compile(r"(?<![\w/.-])(?:\.ci|bench|cmake|docs|examples|scripts|src|tests)/[\w/.-]*[\w/]")


@pytest.mark.parametrize(
    "page", sorted({*PAGES, *ROOT.glob("bench/*.md")}), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for link in map(urlsplit, links(page)):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), link.geturl()
        if link.fragment:
            assert link.fragment in anchors(target), link.geturl()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_files_that_are_named_exist(page):
    for name in PATH.findall(page.read_text(encoding="utf-8")):
        # A header and its source may go by their common stem.
        assert (ROOT / name).exists() or any(ROOT.glob(f"{name}.*")), name


def test_the_readme_lists_every_page():
    listed = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}
