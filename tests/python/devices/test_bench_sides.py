"""The benchmark's sides on a GPU, at a tiny size. test_bench_gpu.py has the rest of its logic."""

import pytest

from bench.case import Case, Data, Rotation
from bench.gpu import engine, suites
from bench.gpu.device import Device

pytestmark = pytest.mark.cuda
CASE = Case("tiny", 4, 2, 32, (64, 64))
GRAPHS = {s for each in suites.ATTENTION for s in each.storages if s.endswith(engine.GRAPH)}


@pytest.mark.parametrize("storage", ["float16 NHD", "int8 packed", *sorted(GRAPHS)])
def test_the_operators_are_right_in_each_round(storage):
    data, way = Data(CASE), engine.way(Device("cuda:0", 16, sample_seconds=0), CASE, storage)
    runner, expected = way.build(data, Rotation(steps=1, depth=2)), data.expected()
    for _ in range(2):
        runner.reset()
        runner.run()
        assert expected.error(runner.output()) <= way.tolerance
