"""The site that scripts/docs has built works from a folder, with no network."""

import os
import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from manual import PAGES, ROOT

SITE = ROOT / "build-docs/html"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.anchors, self.links, self.loads, self.text = {""}, set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.anchors.add(attributes.get("id"))
        if url := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.loads).add(urlsplit(url))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def site():
    if not SITE.exists() and not os.environ.get("CI"):
        pytest.skip("run scripts/docs first")
    pages = {path: Page(path) for path in SITE.rglob("*.html")}
    manual = {SITE / page.relative_to(ROOT).with_suffix(".html") for page in PAGES}
    assert {SITE / "index.html", *manual} <= pages.keys()
    return pages


def test_links_lead_somewhere(site):
    for path, page in site.items():
        for url in page.links | page.loads:
            if url.scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            assert target.is_file(), (path, url.geturl())
            if target in site:
                assert unquote(url.fragment) in site[target].anchors, (path, url.geturl())


def test_nothing_is_loaded_from_another_host(site):
    assert [url.geturl() for page in site.values() for url in page.loads if url.netloc] == []


def test_the_rules_that_open_a_header_or_a_section_reach_the_reference(site):
    """They are in plain comments, which Doxygen would drop without a warning."""

    def letters(text):
        return "".join(filter(str.isalpha, text))

    shown = letters("".join(page.text for page in site.values()))
    headers = [path for path in ROOT.glob("include/pagedkv/*.h") if path.name != "pagedkv.h"]
    opening = re.compile(r"(?:\A|----\n\n)((?://(?!/).*\n)+)")
    rules = [rule for path in headers for rule in opening.findall(path.read_text(encoding="utf-8"))]
    assert rules
    assert [rule for rule in rules if letters(rule) not in shown] == []
