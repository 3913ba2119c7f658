"""What is measured, and at which sizes."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator

import torch

from bench.case import Case, Rotation
from bench.gpu import attention
from bench.gpu.device import Device
from bench.session import Session
from bench.suites import operators
from bench.suites.operators.timing import race
from bench.suites.operators.workloads import make_workload

# A layer of a decode case is several times an H100's cache. Lengths are whole pages.
ATTENTION = {
    Case("long", 32, 8, 128, (131072,)): ("float16", "bfloat16", "float8_e4m3", "int8", "int4"),
    Case("batch", 32, 8, 128, (8192,) * 16): ("float16",),
    Case("ungrouped", 32, 32, 128, (32768,)): ("float16",),
    Case("latent", 16, 1, 576, (8192,) * 32, latent_dim=512): ("bfloat16",),
    Case("prompt", 32, 8, 128, (8192,), new=8192): ("float16", "bfloat16"),
    Case("chunk", 32, 8, 128, (32768,), new=2048): ("float16",),
}
_DECODE, _PREFILL = Rotation(steps=8, depth=8), Rotation(steps=2, depth=4)


def measure_operator(session: Session, device: Device, case: str) -> None:
    session.progress(case)
    torch.manual_seed(0)
    with torch.device(device.name):
        workload = make_workload(case, device.copy_bytes)
    workload = dataclasses.replace(workload, over_torch=None)
    race(session, case, workload, device.copy, device.steady_seconds)


def _measurements(
    session: Session, device: Device
) -> Iterator[tuple[str, str, Callable[[], None]]]:
    for case, formats in ATTENTION.items():
        suite, rotation = ("decode", _DECODE) if case.new == 1 else ("prefill", _PREFILL)
        arguments = session, device, case, session.formats(formats), rotation
        yield suite, case.name, functools.partial(attention.measure, *arguments)
    for name in operators.CASES:
        yield "operators", name, functools.partial(measure_operator, session, device, name)


def run(session: Session, device: Device, after_each: Callable[[], object]) -> None:
    for suite, case, measure in _measurements(session, device):
        if not session.wants(case):
            continue
        session.suite = suite
        try:
            measure()
        except Exception as error:  # The other cases are still worth their results.
            traceback.print_exc()
            session.fail(f"{case}: {type(error).__name__}: {error}")
        torch.cuda.empty_cache()  # A Cache cannot use what torch keeps.
        after_each()
