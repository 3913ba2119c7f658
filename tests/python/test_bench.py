"""The benchmark's harness on tiny shapes: what it accepts and reports, never how fast."""

import dataclasses
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import pagedkv
import reference
from bench import report
from bench.case import Case, Data, Rotation
from bench.compare import Targets, compare
from bench.estimate import ratio
from bench.results import Figure, Results
from bench.session import BASELINE, OURS, Options, Session
from bench.suites import engine, quality, scale
from bench.suites.quality import rivals

TINY = Case("tiny", 4, 2, 32, (96, 96), new=3, shared=40)

PEER = """
import os
import numpy as np
from bench.side import Runner, Way

def load(threads):
    return "1"

def build(data, rotation):
    case = data.case
    q = data.q.reshape(len(case.lengths), case.new, case.kv_heads, case.group, -1)
    k, v = (data.pool[np.stack(rows)] for rows in (data.keys, data.values))
    weights = np.exp(np.einsum("bthgd,bnhd->bhgtn", q, k) / case.head_dim**0.5)
    weights *= np.tri(case.new, k.shape[1], k.shape[1] - case.new)
    {fault}
    out = np.einsum("bhgtn,bnhd->bthgd", weights / weights.sum(-1, keepdims=True), v)
    return Runner(lambda: None, lambda: out.reshape(data.q.shape))

def ways(case, storage):
    return [Way("einsum", 32, build)]
"""

SLOWED = """
import time
__version__, _step = "slowed", Cache.step
def _slow_step(self, batch):
    time.sleep(0.01 * (len(batch) > 1))
    return _step(self, batch)
Cache.step = _slow_step
"""


def start(*peers):
    session = Session(Options(formats=["float16"], peers=peers, rounds=2, rotation_bytes=1 << 17))
    session.suite = "decode"
    return session


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("peers")
    faults = {
        "right": "",
        "lazy": "weights[..., :16] = 0",
        "nan": "weights[0, 0, 0, 0, 0] = np.nan",
        "dying": "os._exit(3)",
    }
    for name, fault in faults.items():
        (directory / f"{name}.py").write_text(PEER.format(fault=fault))
    (directory / "absent.py").write_text("import a_package_that_is_not_installed")
    session = start(*map(str, directory.iterdir()))
    try:
        compare(session, TINY, Targets("bare read", share=0.5, fastest_peer=1), session.peers())
    finally:
        session.close()
    return session.results


def test_wrong_and_dying_sides_fail_the_run_and_set_no_target(results):
    assert len(results.failures) == 3
    for message in ("lazy (einsum) is wrong", "nan (einsum) is wrong", "ended with status 3"):
        assert any(message in failure for failure in results.failures)
    assert {t.side for t in results.timings} == {OURS, "right", "bare read", "FMA peak"}
    assert [figure.against for figure in results.figures] == ["", "right: einsum"]


def test_an_absent_peer_is_named(results):
    assert "a_package_that_is_not_installed" in results.skipped["absent"]


def test_every_kind_of_case_runs_on_pagedkv():
    cases = [
        Case("ragged", 4, 2, 32, (5, 70)),
        Case("prompt", 4, 2, 32, (50,), new=50),
        Case("window", 4, 2, 32, (700,), window=48),
        Case("latent", 4, 1, 48, (70,), latent_dim=32),
    ]
    session = start()
    try:
        race = session.race([(case, OURS, "float16") for case in cases])
    finally:
        session.close()
    assert session.results.failures == []
    assert [timing.case for timing in race.ours] == [case.name for case in cases]


@pytest.fixture
def with_slow_baseline(tmp_path):
    """A session whose baseline is the package under test, with a pause in each batched step."""
    (tmp_path / "pagedkv").mkdir()
    for entry in Path(pagedkv.__file__).parent.iterdir():
        if entry.name not in ("__init__.py", "__pycache__"):
            (tmp_path / "pagedkv" / entry.name).symlink_to(entry)
    (tmp_path / "pagedkv" / "__init__.py").write_text(Path(pagedkv.__file__).read_text() + SLOWED)
    options = Options(baseline=tmp_path, formats=["float16"], rounds=3, rotation_bytes=1 << 17)
    with closing(Session(options)) as session:
        yield session


def test_attention_is_raced_against_the_baseline(with_slow_baseline):
    race = with_slow_baseline.race([(TINY, OURS, "float16")])
    assert [timing.side for timing in race.timings] == [OURS, BASELINE]
    ours, baseline = (timing.seconds for timing in race.timings)
    (figure,) = with_slow_baseline.results.figures
    assert figure.measure == "speed over the baseline"
    assert figure.value == ratio(baseline, ours).value
    assert with_slow_baseline.results.versions == {OURS: pagedkv.__version__, BASELINE: "slowed"}


def test_the_scale_suite_pairs_each_size_with_the_baseline(with_slow_baseline, monkeypatch):
    monkeypatch.setattr(scale, "_FULL", dataclasses.replace(scale._FULL, large=3000, small=2000))
    session = with_slow_baseline
    session.options = dataclasses.replace(session.options, cases=["lookup", "step"])
    scale.run(session)
    assert session.results.failures == []
    assert session.results.versions[BASELINE] == "slowed"
    speeds = {f.measure: f.value for f in session.results.figures if f.case == "step"}
    assert speeds["speed over the baseline at 3,000 pages"] > 2
    assert speeds["speed over the baseline at 2,000 pages"] > 2


def test_the_expected_output_is_causal_attention():
    data = Data(TINY)
    k, v = data.pool[data.keys[1]], data.pool[data.values[1]]
    dense, _ = reference.attention(data.q[3:], k, v)
    np.testing.assert_allclose(data.expected().output[3:], dense, atol=1e-12)


def test_work_is_counted_as_the_mask_and_the_sharing_allow():
    assert TINY.flop == 2 * (94 + 95 + 96) * 4 * 4 * 32
    assert TINY.kv_bytes(16) == (40 + 2 * 56) * 2 * 2 * 32 * 2
    small = Case("small", 9, 3, 64, (4096,))
    assert Rotation.covering(small, 16, 1 << 30, 1e12) == Rotation(steps=11, depth=32)


def test_a_later_run_replaces_its_rows_and_keeps_the_rest(results, tmp_path):
    results.save(tmp_path / "run.json")
    merged = Results.load(tmp_path / "run.json")
    redone = dataclasses.replace(results.figures[0], value=0.25)
    merged.merge(Results(results.cpu, results.threads, figures=[redone]))
    assert merged.figures == [redone, results.figures[1]]
    assert merged.timings == results.timings
    with pytest.raises(ValueError, match="another CPU"):
        merged.merge(Results("another CPU", results.threads))


def test_the_page_gets_each_figure_with_its_verdict(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("above\n<!-- figures -->\nstale\n<!-- end of figures -->\nbelow\n")
    figures = [
        Figure("decode", "A", "float16", "share", 0.7, "%", at_least=0.72),
        Figure("decode", "B", "float16", "growth", 1.05, at_most=1.1),
    ]
    report.update_page(page, Results("a CPU", 2, figures=figures))
    text = " ".join(page.read_text().split())
    assert "| A | float16 | share | 70% | ≥ 72% | NO |" in text
    assert "| B | float16 | growth | 1.05x | ≤ 1.1x | yes |" in text
    assert text.startswith("above") and text.endswith("below") and "stale" not in text


@pytest.mark.parametrize(
    ("rounds", "ends"), [(6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
)
def test_an_interval_has_the_ranks_of_the_sign_test_tables(rounds, ends):
    estimate = ratio(range(rounds, 0, -1), [1] * rounds)
    assert (estimate.low, estimate.high) == ends


def test_rounds_go_on_until_the_ratio_is_precise():
    def rounds(noise):
        draw = np.random.default_rng(0).normal
        sides = {"a": lambda: 1.0, "b": lambda: draw(2, noise)}
        seconds = Session(Options()).interleave(sides, most=201)
        return len(seconds["a"]), ratio(seconds["b"], seconds["a"]).reach <= 0.02

    assert rounds(0.001) == (6, True)
    count, precise = rounds(0.1)
    assert 6 < count < 201 and precise
    assert rounds(0.6) == (201, False)


def test_a_figure_says_how_sure_it_is(tmp_path):
    session = Session(Options())
    session.suite = "decode"
    for case, samples in {
        "clear": [1.19, 1.2, 1.2, 1.2, 1.2, 1.21],
        "close": [0.99, 1.01, 1.01, 1.01, 1.01, 1.02],
        "wide": [0.5, 0.8, 0.8, 0.8, 0.8, 0.9],
        "few": [1.2] * 5,
    }.items():
        session.figure(case, "", "speed", ratio(samples, [1] * len(samples)), at_least=1)
    session.results.save(tmp_path / "run.json")
    text = " ".join(report.render(Results.load(tmp_path / "run.json")).split())
    assert "clear speed 1.2x 1.19x to 1.21x ≥ 1x yes close" in text
    assert "close speed 1.01x 0.99x to 1.02x ≥ 1x yes? wide" in text
    assert "wide speed 0.8x 0.5x to 0.9x, noisy ≥ 1x NO few" in text
    assert "few speed 1.2x noisy ≥ 1x yes? 3 of 4" in text
    assert "NOISY: 2 of 4 figures" in text


def test_the_rival_roundings_follow_their_rules():
    x = np.zeros((2, 32), np.float32)
    x[0, :4] = 254, -3, 100.9, 0.9
    np.testing.assert_array_equal(rivals.q8_0(x)[:, :4], [[254, -4, 100, 0], [0] * 4])
    x[0, :4] = 16, -16, 4.9, -3.1
    np.testing.assert_array_equal(rivals.q4_0(x)[:, :4], [[16, -14, 4, -4], [0] * 4])


def test_int8_loses_less_than_q8_0_on_keys_with_huge_channels_and_little_once_centered():
    session = Session(Options(cases=["outliers-*"], formats=["int8"]))
    quality.run(session)
    assert [f.met for f in session.results.figures if f.met is not None] == [True] * 10
    assert session.results.failures == []


def test_the_engine_suite_checks_and_compares_every_layout(monkeypatch):
    monkeypatch.setattr(engine, "A", dataclasses.replace(TINY, name="A"))
    monkeypatch.setattr(engine, "_PLANNING", dataclasses.replace(TINY, name="planning"))
    with closing(start("none")) as session:
        session.options = dataclasses.replace(session.options, cases=["A", "planning"])
        engine.run(session)
    assert session.results.failures == []
    layouts = [figure.format.split()[1] for figure in session.results.figures]
    assert layouts == ["NHD", "dense", "packed", "HND", "x-split", "NHD"]
