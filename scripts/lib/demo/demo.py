"""A Transformers model answers questions about one document, with its KV cache in pagedkv."""

# A first run installs torch and builds pagedkv, so this file imports neither until they are there.

import argparse
import importlib
import io
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

from document import read_document
from errors import DemoError
from jobs import Job
from progress import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = Path(__file__).with_name("demo.txt")
DEFAULT_QUESTIONS = [
    "How tall is the lighthouse?",
    "Where does the island's electricity come from?",
    "Where do the puffins breed?",
    "How many bedrooms does the inn have?",
]
QUESTIONS_FOR_ANY_TEXT = [
    "What is this text about?",
    "What is the most important fact in this text?",
    "Who would find this text useful?",
]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="plain text (default: a short guide)")
    add("-q", "--question", action="append", help="may be given several times")
    add("--model", default=DEFAULT_MODEL, help="a model's name or folder (default: %(default)s)")
    add("--compare", action="store_true", help="also run stock Transformers, and compare")
    add("--max-new-tokens", type=int, default=48, metavar="N", help="default: %(default)s")
    add("--format", help="how keys and values are stored (default: float32)")
    add("--memory", help="the cache's budget, such as 2GiB (default: a quarter of the machine's)")
    add("--store", type=Path, metavar="DIR", help="keep what is computed there, for the next run")
    add("--encoding", default="UTF-8", help="of FILE, such as cp1250 (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.max_new_tokens < 1:
        parser.error(f"--max-new-tokens is {arguments.max_new_tokens}; give 1 or more")
    if any(not question.strip() for question in arguments.question or ()):
        parser.error("a question is empty")
    if any("\udc80" <= letter <= "\udcff" for letter in "".join(arguments.question or ())):
        parser.error(f"a question is not {sys.getfilesystemencoding()}, the terminal's encoding")
    if not arguments.question:
        arguments.question = QUESTIONS_FOR_ANY_TEXT if arguments.file else DEFAULT_QUESTIONS
    arguments.file = arguments.file or DEFAULT_TEXT
    return arguments


def load(name: str, progress: Progress) -> tuple[Any, Any]:
    """Returns the model and its tokenizer."""
    with progress.task("importing torch and Transformers"):
        import torch
        import transformers.modeling_utils

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not progress.on_terminal:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    progress.say(f"Loading {name}")
    try:
        with progress.task("loading the model"), progress.leaving_the_terminal():
            # Most CPUs have no 16-bit matrix instructions, and run float32 several times faster.
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DemoError(f"cannot load the model {name}: {reason}") from error


def find_new_packages() -> None:
    """Python read its .pth files and listed its folders before the jobs added to them."""
    site.addsitedir(sysconfig.get_path("purelib"))
    importlib.invalidate_caches()


def set_up_and_load(name: str, progress: Progress) -> tuple[Any, Any]:
    """Builds pagedkv, and meanwhile installs torch and loads the model."""
    if not Path(sysconfig.get_path("purelib"), "pagedkv.pth").exists():
        progress.say(
            "The first run builds pagedkv, installs torch and Transformers in .venv, and downloads "
            "the model.\nThat takes about two minutes on two cores, plus the time of the downloads."
        )
    with Job("installing the build tools", "setup_tools", progress) as tools:
        tools.wait()
    with Job("building pagedkv", "setup_for_demo", progress) as build:
        with Job("installing torch and Transformers", "setup_tools transformers", progress) as job:
            job.wait(watching=build)
        find_new_packages()
        loaded = load(name, progress)
        build.wait()
    find_new_packages()
    return loaded


def main(argv: list[str] | None = None, *, set_up: bool = False) -> int:
    arguments = parse_arguments(argv)
    try:
        text = read_document(arguments.file, arguments.encoding)
        with Progress() as progress:
            model, tokenizer = (set_up_and_load if set_up else load)(arguments.model, progress)
            from answers import answer_questions

            answer_questions(model, tokenizer, text, arguments, progress)
    except DemoError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. The next run keeps what was installed and built.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    sys.exit(main(set_up=True))
