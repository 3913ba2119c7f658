"""The launcher's own process: reads the options, starts the program, and reports."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pagedkv
from pagedkv._sizes import parse_size
from pagedkv.transformers._launch.tally import summary

SETTINGS_VARIABLE = "_PAGEDKV_LAUNCHER"  # `site/sitecustomize.py` repeats the name.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m pagedkv.transformers",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]",
        description="Runs a program, and calls pagedkv.transformers.enable on each model that it "
        "loads with from_pretrained. At the end it prints the tokens computed and reused.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("--format", help="how keys and values are stored (default: the model's dtype)")
    add("--value-format", metavar="FORMAT", help="the same, for values alone")
    add("--calibrate", action=either, help="fit compressed keys to the model (default: if needed)")
    add("--key-scale", type=float, metavar="X", help="for FP8 keys")
    add("--value-scale", type=float, metavar="X", help="for FP8 values")
    add("--memory", metavar="SIZE", help="each model's budget, such as 4GiB")
    add("--page-size", type=int, metavar="N", help="the tokens in a page")
    add("--threads", type=int, metavar="N", help="for attention (default: torch's)")
    add("--window", type=int, metavar="N", help="for endless generation: the tokens in view")
    add("--sinks", type=int, metavar="N", help="how many of those are the first tokens")
    add("--store", action="append", metavar="WHERE", help="a directory or valkey:// URL")
    add("--reuse", action=either, help="reuse the prefixes of earlier calls (default: yes)")
    add("--keep-hidden", action=either, help="also for calls that read all logits (default: yes)")
    add("--frozen", action="store_true", help="promise that the weights will not change")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="a script or an installed command")
    return parser


def open_store(place: str) -> pagedkv.Store:
    return pagedkv.ValkeyStore(place) if "://" in place else pagedkv.DirectoryStore(place)


def _anchored(place: str) -> str:
    """The same store from any directory, since the program may change its own."""
    if "://" not in place:
        return os.path.abspath(place)
    relative = r"(?<=[?&])ssl_(ca_certs|ca_path|certfile|keyfile)=(?!/|%2[fF]|&|$)"
    return re.sub(relative, lambda option: f"{option[0]}{quote(os.getcwdb())}/", place)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Finds bad options now. Later they would only be a warning, after the model has loaded."""
    if "memory" in options:
        parse_size(options["memory"], "--memory")
    names = options.keys() & {"format", "value_format", "key_scale", "value_scale"}
    storage: dict[str, Any] = {"format": "float32"} | {name: options[name] for name in names}
    layer = pagedkv.Layer(query_heads=1, kv_heads=1, head_dim=2, **storage)
    sizes = {name: options[name] for name in options.keys() & {"page_size", "threads"}}
    cache = pagedkv.Cache([layer], memory="1GiB", **sizes)
    if "window" in options:
        cache.sequence().slide(options["window"], sinks=options.get("sinks", 4))
    elif "sinks" in options:
        raise pagedkv.InvalidArgument("--sinks needs --window")
    if options.get("calibrate") and not layer.format.startswith(("int", "float8")):
        raise pagedkv.InvalidArgument("--calibrate needs int8, int4 or FP8 as --format")
    if not options.get("reuse", True) and (options.get("keep_hidden") or "store" in options):
        raise pagedkv.InvalidArgument("--no-reuse would leave --keep-hidden or --store unused")
    places = [_anchored(place) for place in options.pop("store", ())]
    for place in places:
        open_store(place)
    return {"keep_hidden": options.get("reuse", True), **options, "stores": places}


def _command(words: list[str]) -> list[str]:
    name, *arguments = words
    path = Path(name)
    # This interpreter's commands come first, as if its environment were active.
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if path.suffix != ".py" and (command := shutil.which(name, path=search)):
        return [command, *arguments]
    if path.exists():
        return [sys.executable, *words]
    raise pagedkv.InvalidArgument(f"{name} is neither a file nor an installed command")


def _run(command: list[str], environment: dict[str, str]) -> int:
    program: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if program is None:
            early.append(number)
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            program.send_signal(number)

    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:  # As under nohup.
            signal.signal(signal.Signals[name], pass_on)
    program = subprocess.Popen(command, env=environment, close_fds=False)
    for number in early:
        program.send_signal(number)
    status = program.wait()
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the program too, and a second would cut it short."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def main() -> int:
    parser = _parser()
    options = vars(parser.parse_args())
    module, program = options.pop("module", None), options.pop("program", [])
    program = program[1:] if program[:1] == ["--"] and not module else program
    if not (module or program):
        parser.error("give a script, a command, or -m and a module")
    try:
        command = [sys.executable, "-m", *module, *program] if module else _command(program)
        options = _checked(options)
    except pagedkv.Error as error:
        parser.error(str(error))
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory(prefix="pagedkv-", ignore_cleanup_errors=True) as folder:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            SETTINGS_VARIABLE: json.dumps({"options": options, "tally": folder}),
        }
        try:
            status = _run(command, environment)
        except OSError as error:
            parser.error(f"cannot run {command[0]}: {error.strerror}")
        print(summary(folder), file=sys.stderr)
    return status
