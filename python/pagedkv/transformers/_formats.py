"""Measures what the chosen formats cost a model, and makes up for it where that is much."""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from pagedkv import InvalidArgument, Layer
from pagedkv.transformers._adapter import Adapter
from pagedkv.transformers._calibration import Sample, sample_ids, scattered_positions
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._layout import FORMATS, Layout
from pagedkv.transformers._members import Members
from pagedkv.transformers._sample_encoder import WithSampleEncoder
from pagedkv.transformers._storage import (
    COMPRESSED,
    bits_per_value,
    owner_of,
    with_formats,
    with_key_formats,
)
from pagedkv.transformers._trial import Trial, compare, run_trial, trial_engine

# The KL divergence on the sample that counts as much. It is several times what the format costs a
# model without offsets in its keys, so that such a model stores what it was asked to.
_LIMITS = {"bfloat16": 0.01, "int8": 0.01, "float8_e4m3": 0.03, "float8_e5m2": 0.1, "int4": 0.1}
# A figure varies by less than this factor with the number of threads. One that is nearer to a
# threshold is measured again on one thread, so that every process decides alike.
_NOISE = 3
_WIDER = {"int8": "float16", "int4": "int8", "float8_e4m3": "int8", "float8_e5m2": "int8"}
_MOST_ADDED_BITS = 1  # For each value, on average.
_SHARE_TO_REMOVE = 0.95  # Of the error that wider keys in every layer would remove.


@dataclass(frozen=True)
class _Verdict:
    layers: list[Layer]
    before: float | None  # The KL divergence with the layers that were asked for, if measured.
    after: float
    remedy: str | None = None  # Other arguments for `enable`, if the loss stays large.


class _Meter:
    """Runs the sample tokens through the model."""

    def __init__(self, trial: Trial, decoder: Any, is_endless: bool) -> None:
        self._trial, self._decoder, self._is_endless = trial, decoder, is_endless
        self._ids = sample_ids(decoder)
        self._exact = self._logits(trial.lossless)

    def _logits(self, layers: list[Layer]) -> list[torch.Tensor]:
        return list(self._trial.logits(layers, self._ids, last=len(self._ids) // 2))

    def kl(self, layers: list[Layer]) -> float:
        return compare(self._exact, self._logits(layers)).kl

    @functools.cached_property
    def samples(self) -> dict[int, Sample]:
        """There is one for each layer that stores keys of its own."""
        found = {}

        def copied(x: torch.Tensor) -> torch.Tensor:
            return x.to("cpu", torch.float32, copy=True)

        def observe(index: int, q: Any, k: Any, v: Any, scale: float) -> None:
            if k is not None:
                found[index] = Sample(copied(q), copied(k), v if v is None else copied(v), scale)

        trial, ids = self._trial, self._ids
        positions = (
            None if self._is_endless else scattered_positions(self._decoder.config, len(ids))
        )
        next(trial.logits(trial.lossless, ids, positions=positions, last=1, observer=observe))
        return found


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """The last bits of torch's sums depend on how many threads share them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _limit(decoder: Any, layers: list[Layer]) -> float:
    """The limit of the coarsest format. It is 0 if no format needs measuring."""
    formats = {format for layer in layers for format in (layer.format, layer.value_format)}
    return max(
        (_LIMITS.get(each or "", 0) for each in formats - {FORMATS[decoder.dtype]}), default=0
    )


def needs_measuring(decoder: Any, layers: list[Layer], calibrate: bool | None) -> bool:
    if calibrate and not any(layer.format in COMPRESSED for layer in layers):
        raise InvalidArgument(
            f"calibrate=True is for keys in {', '.join(COMPRESSED)}; choose one as `format`"
        )
    return calibrate is not False and _limit(decoder, layers) > 0


def checked_layers(
    model: Any,
    decoder: Any,
    layout: Layout,
    layers: list[Layer],
    calibrate: bool | None,
    may_widen: bool,
    **slide: Any,
) -> list[Layer]:
    """The layers to use in place of those that were asked for. `slide` has `window` and `sinks`."""
    name, limit = type(model).__name__, _limit(decoder, layers)
    if model.config.is_encoder_decoder:
        model = WithSampleEncoder(model, decoder, layout.encoder_width)
    engine = replace(trial_engine(decoder, layout, layers, 0), **slide)  # It refuses bad layers.
    adapter = Adapter(model, PagedDecoder(Members(decoder), engine, None), refusal="{}")

    def judge(trial: Trial) -> _Verdict:
        meter = _Meter(trial, decoder, engine.window is not None)
        before = None if calibrate else meter.kl(layers)
        if before is not None and before < limit / _NOISE:
            return _Verdict(layers, before, before)
        with _on_one_thread():
            verdict = _decide(meter, layers, before, limit, may_widen)
            if verdict.after <= limit:
                return verdict
            return replace(verdict, remedy=_remedy(meter, layers, FORMATS[decoder.dtype]))

    adapter.install()
    try:
        verdict = run_trial(model, adapter, judge)
    except Exception as error:  # Such a model may still run well on real text.
        failure = f"pagedkv could not measure what its formats cost {name}: {error}"
        if calibrate:
            raise InvalidArgument(f"{failure}; leave `calibrate` out") from error
        warnings.warn(f"{failure}; try handle.check() on a text", stacklevel=3)
        return layers
    finally:
        adapter.uninstall()
    if verdict.layers != layers:
        _log_change(name, layers, verdict)
    if verdict.remedy is not None:
        warnings.warn(
            f"pagedkv's formats change {name}'s predictions much: the KL divergence on sample "
            f"tokens is {verdict.after:.2g}; call enable() with {verdict.remedy}",
            stacklevel=3,
        )
    return verdict.layers


def _decide(
    meter: _Meter, layers: list[Layer], before: float | None, limit: float, may_widen: bool
) -> _Verdict:
    """Unless calibration was asked for, it is kept only where it is needed and it helps."""
    if before is not None and before < limit * _NOISE and (before := meter.kl(layers)) <= limit:
        return _Verdict(layers, before, before)
    improved, after = _improved(meter, layers, limit, may_widen)
    if before is not None and before < after * _NOISE and (before := meter.kl(layers)) <= after:
        return _Verdict(layers, before, before)
    return _Verdict(improved, before, after)


def _improved(
    meter: _Meter, layers: list[Layer], limit: float, may_widen: bool
) -> tuple[list[Layer], float]:
    """Calibrates, and then gives wider keys to some layers if that is not enough."""
    samples = {i: each for i, each in meter.samples.items() if layers[i].format in COMPRESSED}
    fitted = {index: sample.calibrated(layers[index]) for index, sample in samples.items()}
    owners = (fitted.get(owner_of(layers, index)) for index in range(len(layers)))
    layers = [
        replace(layer, key_center=owner.key_center, key_spread=owner.key_spread) if owner else layer
        for layer, owner in zip(layers, owners, strict=True)
    ]
    kl = meter.kl(layers)
    if kl > limit and may_widen and (wider := _widened(layers, samples)) != layers:
        return min((layers, kl), (wider, meter.kl(wider)), key=lambda each: each[1])
    return layers, kl


def _widened(layers: list[Layer], samples: dict[int, Sample]) -> list[Layer]:
    """Gives wider keys to the layers whose attention gains the most from them."""
    gains = {}
    for index, sample in samples.items():
        layer = layers[index]
        exact = sample.attention(with_formats(layer, "float32", "float32"))
        narrow, wide = (
            float((sample.attention(each) - exact).square().sum() / exact.square().sum())
            for each in (layer, with_formats(layer, _WIDER[layer.format]))
        )
        if narrow > wide:  # It is not so for keys beyond float16's range, which give NaN.
            gains[index] = narrow - wide
    formats: dict[int, str] = {}
    most_bits, removed = bits_per_value(layers) + _MOST_ADDED_BITS, 0.0
    for index in sorted(gains, key=gains.__getitem__, reverse=True):
        more = formats | {index: _WIDER[layers[index].format]}
        is_enough = removed >= _SHARE_TO_REMOVE * sum(gains.values())
        if is_enough or bits_per_value(with_key_formats(layers, more)) > most_bits:
            break
        formats, removed = more, removed + gains[index]
    return with_key_formats(layers, formats)


def _remedy(meter: _Meter, asked: list[Layer], dtype: str) -> str:
    """The smallest formats that are measured to cost little, or else the model's own."""
    limit = _LIMITS["int8"]
    for keys, values in ("int8", "int8"), ("float16", "int8"), ("float16", "float16"):
        other = [with_formats(layer, keys, values) for layer in asked]
        if other != asked and _improved(meter, other, limit, may_widen=True)[1] <= limit:
            break
    else:
        keys = values = dtype
    names_values = keys != values or any(layer.value_format != layer.format for layer in asked)
    return f"format={keys!r}" + f", value_format={values!r}" * names_values


def _log_change(name: str, asked: list[Layer], verdict: _Verdict) -> None:
    chosen, before, after = verdict.layers, verdict.before, verdict.after
    wider = {i: layer.format for i, layer in enumerate(chosen) if layer.format != asked[i].format}
    message = f"pagedkv calibrated {name}'s keys"
    if wider:
        message += f", and stores those of layers {list(wider)} as {next(iter(wider.values()))}"
    message += f". At {bits_per_value(chosen):.3g} bits a value, the KL divergence on sample tokens"
    message += f" is {after:.2g}" if before is None else f" falls from {before:.2g} to {after:.2g}"
    message += ". handle.check() gives the figure for a text"
    # Python shows no lower level by default, and the user should see what was not asked for.
    level = logging.INFO if before is None and not wider else logging.WARNING
    logging.getLogger("pagedkv").log(level, "%s.", message)
