"""What is measured, at which sizes, and in which order."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator

import torch

from bench.case import Case, Rotation
from bench.gpu import attention
from bench.gpu.device import Device
from bench.gpu.engine import GRAPH
from bench.session import Session
from bench.suites import operators
from bench.suites.operators.timing import race
from bench.suites.operators.workloads import make_workload


@dataclasses.dataclass(frozen=True)
class Attention:
    case: Case
    storages: tuple[str, ...]
    rotation: Rotation
    targeted: bool = True


def _eager_and_graph(*storages: str) -> tuple[str, ...]:
    return tuple(storage + ending for storage in storages for ending in ("", GRAPH))


_COMPRESSED = "int8", "float8_e4m3", "int4"
_USUAL = "float16", "float16 NHD"
_WITH_GRAPH = "float16", *_eager_and_graph("float16 NHD")
_EVERY_CACHE = "bfloat16", *_COMPRESSED
_EVERY_BLOCK = _eager_and_graph(
    "bfloat16 NHD", "float8_e4m3 NHD", *(f"{name} packed" for name in ("float16", *_COMPRESSED))
)
_DECODE, _PREFILL = Rotation(steps=8, depth=8), Rotation(steps=2, depth=4)

# The most telling come first, in case time runs out. Lengths are whole pages.
ATTENTION = (
    Attention(Case("batch", 32, 8, 128, (8192,) * 16), _WITH_GRAPH + _EVERY_BLOCK, _DECODE),
    Attention(Case("prompt", 32, 8, 128, (8192,), new=8192), (*_USUAL, "bfloat16"), _PREFILL),
    # The host is the limit here, so a step has as many layers as a model.
    Attention(Case("short", 32, 8, 128, (512,) * 4), _WITH_GRAPH, Rotation(16, 32), targeted=False),
    Attention(Case("long", 32, 8, 128, (131072,)), _WITH_GRAPH + _EVERY_CACHE, _DECODE),
    # Its 400 heads are a few more than the blocks of threads that an H100 runs at once.
    Attention(Case("uneven", 32, 8, 128, (8192,) * 50), _WITH_GRAPH, _DECODE),
    Attention(Case("chunk", 32, 8, 128, (32768,), new=2048), _USUAL, _PREFILL),
    Attention(Case("ungrouped", 32, 32, 128, (32768,)), _USUAL, _DECODE),
    Attention(
        Case("latent", 16, 1, 576, (8192,) * 32, latent_dim=512),
        ("bfloat16",),
        _DECODE,
        targeted=False,
    ),
)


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
    for each in ATTENTION:
        suite = "decode" if each.case.new == 1 else "prefill"
        arguments = session, device, each.case, each.storages, each.rotation, each.targeted
        yield suite, each.case.name, functools.partial(attention.measure, *arguments)
    for name in operators.CASES:
        yield "operators", name, functools.partial(measure_operator, session, device, name)


def run(session: Session, device: Device, after_each: Callable[[], object]) -> None:
    """An interruption or a fault of the GPU ends it with a failure that names the cases left."""
    left = [each for each in _measurements(session, device) if session.wants(each[1])]
    reason = "a kernel has faulted"
    try:
        while left and not device.has_faulted():
            torch.cuda.empty_cache()  # A Cache cannot use what torch keeps.
            session.suite, case, measure = left[0]
            try:
                measure()
            except Exception as error:  # The other cases are still worth their results.
                traceback.print_exc()
                session.fail(f"{case}: {type(error).__name__}: {error}")
            del left[0]
            after_each()
    except KeyboardInterrupt:
        reason = "the run was interrupted"
    if left:
        session.fail(f"{reason}, so these are not measured: {' '.join(each[1] for each in left)}")
        after_each()
