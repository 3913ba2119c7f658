"""A Sphinx extension that warns of each public name that the reference lacks or leaves blank."""

import dataclasses
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

MODULES = ("pagedkv", "pagedkv.ops", "pagedkv.torch", "pagedkv.transformers")
# Fields, enumerators and constants are often clear from their names and from what holds them.
NEED_A_DESCRIPTION = ("class", "struct", "enum", "typedef", "function")

logger = logging.getLogger(__name__)


def python_names() -> Iterator[str]:
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            if inspect.isclass(value := getattr(module, name)):
                fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                members = {*vars(value), *(field.name for field in fields)}
                yield from (f"{module.__name__}.{name}.{m}" for m in members if m[0] != "_")


def check_python(app: Sphinx, env: BuildEnvironment) -> None:
    """Autodoc leaves out what has no docstring, so one check covers both faults."""
    for name in sorted(set(python_names()) - env.domains.python_domain.objects.keys()):
        logger.warning("%s has no description, or no page in docs/site lists it", name)


def declarations(folder: Path) -> Iterator[ElementTree.Element]:
    """All that Doxygen has found in the public headers."""
    for file in sorted(folder.glob("*.xml")):
        for element in ElementTree.parse(file).iterfind(".//*[@id][@prot='public']"):
            if element.get("kind") != "friend":
                yield element


def is_special_member(declaration: ElementTree.Element) -> bool:
    """Whether it is a constructor, a destructor or an operator, which its class describes."""
    has_result = any(text for part in declaration.iterfind("type") for text in part.itertext())
    is_operator = declaration.findtext("name", "").startswith("operator")
    return declaration.get("kind") == "function" and (is_operator or not has_result)


def check_headers(app: Sphinx, env: BuildEnvironment) -> None:
    shown = {
        anchor
        for page in env.found_docs
        if page.startswith("docs/site/")
        for node in env.get_doctree(page).findall(nodes.Element)
        for anchor in node["ids"]
    }
    # Doxygen lists a C function under its file and under its group.
    found = {d.get("id"): d for d in declarations(Path(app.config.breathe_projects["pagedkv"]))}
    for declaration in found.values():
        name = declaration.findtext("name") or declaration.findtext("compoundname")
        location = declaration.find("location")
        header = "" if location is None else location.get("file")
        if declaration.get("id") not in shown:
            logger.warning("%s: no page in docs/site lists %s", header, name)
        is_described = any(
            declaration.find(f"{part}description/para") is not None
            for part in ("brief", "detailed")
        )
        if (
            declaration.get("kind") in NEED_A_DESCRIPTION
            and not is_described
            and not is_special_member(declaration)
        ):
            logger.warning("%s: %s has no description", header, name)


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", check_python)
    app.connect("env-check-consistency", check_headers)
