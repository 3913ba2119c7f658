"""Sphinx's settings for the site that scripts/docs builds. The sources are the whole checkout."""

import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

import pagedkv

HERE = Path(__file__).parent
sys.path.append(str(HERE))

project = "pagedkv"
release = pagedkv.__version__
extensions = ["breathe", "myst_parser", "public_names", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["*.md", "bench/*.md", "docs/*.md", "docs/site/*.rst"]
exclude_patterns = [".*", "build*"]
myst_heading_anchors = 6
smartquotes_action = "D"  # Only dashes: quotation marks here are often those of code.
highlight_language = "text"

default_role = "py:obj"  # A `name` in a docstring is code, and a link if the reference has it.
autodoc_default_options = {"members": True}
autodoc_typehints = "none"  # At run time a tensor's type is `Any`, so the docstrings say more.
napoleon_use_param = False  # Arguments that share a description stay together.
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

breathe_projects = {"pagedkv": str(HERE.parents[1] / "build-docs/xml")}
breathe_default_project = "pagedkv"
breathe_default_members = ("members", "undoc-members")
breathe_domain_by_file_pattern = {"*_c.h": "c"}
breathe_show_include = False
breathe_show_define_initializer = True

html_theme = "furo"
html_title = f"pagedkv {release}"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """The README gets its table of contents here, since a git host would show it as code."""
    if page == root_doc:
        source[0] += "\n" + (HERE / "navigation.txt").read_text(encoding="utf-8")


def drop_opaque_types(
    app: Sphinx,
    kind: str,
    name: str,
    value: object,
    options: object,
    signature: str | None,
    result: str | None,
) -> tuple[str | None, str | None]:
    """The compiled module's signatures come from nanobind, which calls each argument an object."""
    if signature is not None:
        signature = re.sub(r"(?<=\()self(, )?|: object( \| None)?", "", signature)
    return signature, None


def keep_first_line(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Napoleon takes all before a property's first colon for its type, so give it an empty one."""
    if kind == "property" and lines:
        lines[0] = f": {lines[0]}"


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", drop_opaque_types)
    app.connect("autodoc-process-docstring", keep_first_line, priority=0)
    app.connect("source-read", add_navigation)
