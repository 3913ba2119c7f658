"""Measures pagedkv on the first GPU, beside PyTorch, FlashInfer and a copy; see docs/cuda.md.

The exit status is 1 if a side failed or gave a wrong answer, or if a case was not reached. A missed
target is only shown.
"""

import argparse
import signal
import sys
from pathlib import Path

import torch

from bench import ours, report
from bench.gpu import suites
from bench.gpu.device import Device
from bench.session import OURS, Options, Session

_COPY_BYTES = 1 << 30
_SAMPLE_SECONDS = 0.01


def _interrupt_once(*_: object) -> None:
    """`timeout` signals twice, and the second must not cut the report short."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names or patterns, such as long or 'mla-*'")
    add("--json", type=Path, default=Path("build-gpu/results.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)

    session = Session(Options(cases=arguments.cases, threads=0, rounds=7))
    results = session.results
    results.cpu = torch.cuda.get_device_name(0)
    results.versions = {OURS: ours.load(0), "torch": torch.__version__}
    device = Device("cuda:0", _COPY_BYTES, _SAMPLE_SECONDS)
    signal.signal(signal.SIGINT, _interrupt_once)
    suites.run(session, device, lambda: results.save(arguments.json))
    if not (results.timings or results.failures):
        parser.error("the patterns match no case; bench/gpu/suites.py lists them")
    print(report.render(results), end="")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
