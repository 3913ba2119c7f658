"""Prints a public header with the commands that Doxygen needs, so that headers stay plain text.

Each header becomes a group, named after the file, and so does each `// ---- Title ----` section in
it. The `//` comment that opens the header or the section becomes a page, GROUP_rules, because
Breathe cannot show a group's description without its title.
"""

import re
import sys
from pathlib import Path

TITLE = re.compile(r"^// ---- (.+) ----\n", re.MULTILINE)
OPENING_COMMENT = re.compile(r"\n*((?://(?!/).*\n)*)")
NAMESPACE = re.compile(r"^namespace pagedkv(::ops)? \{\n", re.MULTILINE)
END = re.compile(r"^(?=\}  // namespace pagedkv(::ops)?$)|\Z", re.MULTILINE)
# "Errors:" and "Threads:" are set apart wherever they begin a sentence of a comment.
LABEL = re.compile(r"^( */// )(.*\. )??(Errors|Threads|Devices):", re.MULTILINE)
CLOSE_GROUP = "/// @}\n\n"


def define_group(name: str, text: str) -> tuple[str, str]:
    """The group's definition, and the code that follows the opening comment."""
    _, comment, code = OPENING_COMMENT.split(text, maxsplit=1)
    description = re.sub(r"^//", "///", comment, flags=re.MULTILINE)
    return f"/// @defgroup {name} {name}\n\n/// @page {name}_rules\n{description}\n", code


def open_group(name: str) -> str:
    return f"/// @addtogroup {name}\n/// @{{\n\n"


def annotated(header: Path) -> str:
    head, *sections = TITLE.split(header.read_text(encoding="utf-8"))
    text = "".join(define_group(header.stem, head))
    # A group that is opened outside a namespace does not take what is inside.
    text, is_open = NAMESPACE.subn(rf"\g<0>{open_group(header.stem)}", text)
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        name = re.sub(r"\W+", "_", f"{header.stem} {title}").lower()
        definition, code = define_group(name, section)
        text += (CLOSE_GROUP if is_open else "") + definition + open_group(name) + code
        is_open = True
    if is_open:
        text = END.sub(CLOSE_GROUP, text, count=1)
    return LABEL.sub(r"\1\2\n\1\n\1**\3:**", text)


if __name__ == "__main__":
    print(annotated(Path(sys.argv[1])))
