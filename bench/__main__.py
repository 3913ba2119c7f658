"""Measures pagedkv against its peers and the machine's limits; see bench/README.md.

The exit status is 1 if a side failed or gave a wrong answer. A missed target is only shown.
"""

import argparse
import functools
import importlib
import os
import shlex
import sys
import traceback
from pathlib import Path

from bench import report
from bench.formats import TOLERANCE
from bench.peers import PEERS
from bench.results import Results
from bench.session import Options, Session
from bench.suites import SUITES

_ROOT = Path(__file__).parents[1]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"{text} is none of {', '.join(SUITES)}")
    return text


def _peer(text: str) -> str:
    if text not in (*PEERS, "all", "none") and not (text.endswith(".py") and Path(text).is_file()):
        raise argparse.ArgumentTypeError(f"{text} is no .py file, and none of {', '.join(PEERS)}")
    return text


def _build(text: str) -> Path:
    if not any(Path(text, "pagedkv").glob("_core*.so")):
        raise argparse.ArgumentTypeError(f"{text} holds no built pagedkv package")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    several = functools.partial(add, nargs="+", action="extend", default=[])
    add("suites", nargs="*", type=_suite, metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    several("-c", "--case", help="names or patterns, such as A or 'group-*'")
    several("-f", "--format", choices=TOLERANCE, metavar="FORMAT", help=", ".join(TOLERANCE))
    several("-p", "--peer", type=_peer, help=f"{', '.join(PEERS)}, all, none, or a module's path")
    add("--baseline", type=_build, metavar="FOLDER", help="also time the pagedkv package in FOLDER")
    add("--quick", action="store_true", help="the main cases, in about a minute")
    add("--threads", type=_positive, default=Options.threads, help="default: %(default)s")
    add("--rounds", type=_positive, help="default: until ratios are known to 2%%, as time allows")
    add("--model", default=Options.model, help="default: %(default)s")
    add("--json", type=Path, default=_ROOT / "build/bench/results.json", help="where results go")
    add("--chart", type=Path, help="default: beside the JSON, as SVG")
    several("--merge", type=Path, metavar="JSON", help="report these runs, and measure nothing")
    add("--docs", action="store_true", help="rewrite bench/results.md and the charts in docs/")
    return parser


def _measure(arguments: argparse.Namespace) -> Results:
    options = Options(
        cases=arguments.case,
        formats=arguments.format,
        peers=arguments.peer,
        baseline=arguments.baseline,
        quick=arguments.quick,
        threads=arguments.threads,
        rounds=arguments.rounds,
        model=arguments.model,
    )
    session = Session(options)
    words = [word if not os.path.isabs(word) else Path(word).name for word in sys.argv[1:]]
    session.results.commands.append(shlex.join(["scripts/bench", *words]))
    try:
        for suite in SUITES:
            if suite in (arguments.suites or SUITES):
                session.suite = suite
                try:
                    importlib.import_module(f"bench.suites.{suite}").run(session)
                except Exception as error:  # The other suites are still worth their results.
                    traceback.print_exc()
                    session.fail(f"{type(error).__name__}: {error}")
                session.results.save(arguments.json)
    finally:
        session.close()
    return session.results


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    if arguments.merge:
        try:
            results, *later = map(Results.load, arguments.merge)
            for run in later:
                results.merge(run)
        except (OSError, ValueError) as error:
            parser.error(f"--merge: {error}")
    else:
        results = _measure(arguments)
        print(f"Wrote {arguments.json}", file=sys.stderr)
    if not (results.figures or results.timings or results.skipped or results.failures):
        parser.error("the filters match no case; bench/README.md lists them")
    print(report.render(results), end="")

    from bench import chart, engines_chart, model_chart  # Matplotlib is slow to import.

    first = arguments.chart or arguments.json.with_suffix(".svg")
    if arguments.docs:
        report.update_page(_ROOT / "bench/results.md", results)
    charts = {"performance": chart, "engines": engines_chart, "models": model_chart}
    drawn = False
    for name, module in charts.items():
        path = first.with_stem(f"{first.stem}-{name}") if drawn else first
        if arguments.docs and (drawn or not arguments.chart):
            path = _ROOT / f"docs/{name}.svg"
        if module.draw(results, path):
            print(f"Wrote {path}", file=sys.stderr)
            drawn = True
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
