"""Measures what the chosen formats cost a model, and makes up for it where that is much."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from pagedkv import InvalidArgument, Layer, Rope
from pagedkv.transformers._adapter import Adapter
from pagedkv.transformers._calibration import Sample, sample_ids, scattered_positions
from pagedkv.transformers._decoder import PagedDecoder
from pagedkv.transformers._engine import make_engine
from pagedkv.transformers._layout import FORMATS, probe
from pagedkv.transformers._members import Members
from pagedkv.transformers._storage import (
    COMPRESSED,
    bits_per_value,
    make_layers,
    owner_of,
    with_formats,
    with_key_formats,
)
from pagedkv.transformers._trial import Trial, compare, evaluating
from pagedkv.transformers._widening import Widening, can_widen, eager

# The KL divergence on the sample that counts as much. It is several times what the format costs a
# model without offsets in its keys, so that such a model stores what it was asked to.
_LIMITS = {"bfloat16": 0.01, "int8": 0.01, "float8_e4m3": 0.03, "float8_e5m2": 0.1, "int4": 0.1}
# Rounding turns the last bits of a sum into a change of this factor at most, in what is measured.
_NOISE = 3
_WIDER = {"int8": "float16", "int4": "int8", "float8_e4m3": "int8", "float8_e5m2": "int8"}
_MOST_ADDED_BITS = 1  # For each value, on average.
_SHARE_TO_REMOVE = 0.95  # Of the error that wider keys in every layer would remove.
_REMEDIES = (("int8", "int8"), ("float16", "int8"), ("float16", "float16"))


class _Meter:
    """Runs the sample tokens through the model."""

    def __init__(self, trial: Trial, decoder: Any, ropes: list[Rope | None] | None) -> None:
        self._trial, self._decoder, self._is_endless = trial, decoder, ropes is not None
        self._ids, self._lossless = sample_ids(decoder), trial.lossless("float32")
        self._exact = self._logits(self._lossless)
        compare(self._exact, self._exact)  # It raises if they are not numbers.

    def _logits(self, layers: list[Layer]) -> list[torch.Tensor]:
        return list(self._trial.logits(layers, self._ids, last=len(self._ids) // 2))

    def kl(self, layers: list[Layer]) -> float:
        return compare(self._exact, self._logits(layers)).kl

    def samples(self) -> dict[int, Sample]:
        """Of each layer that stores compressed keys, or could."""
        found = {}

        def observe(index: int, *tensors: Any, scale: float) -> None:
            if tensors[1] is not None:
                q, k, v = (
                    x if x is None else x.to("cpu", torch.float32, copy=True) for x in tensors
                )
                found[index] = Sample(q, k, v, scale)

        ids = self._ids
        positions = None if self._is_endless else scattered_positions(self._decoder, len(ids))
        next(self._trial.logits(self._lossless, ids, positions=positions, last=1, observer=observe))
        return found


@contextmanager
def _measuring(
    model: Any, decoder: Any, ropes: list[Rope | None] | None, widens: bool, **slide: Any
) -> Iterator[_Meter]:
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(torch.autocast(decoder.device.type, enabled=False))
        if widens:
            stack.enter_context(eager(decoder.config))
            stack.enter_context(Widening(thins=False))
        layout = probe(decoder)  # Its states have the type that the model now computes in.
        engine = make_engine(decoder, layout, make_layers(layout, ropes, format="float32"))
        adapter = Adapter(
            model, PagedDecoder(Members(decoder), replace(engine, **slide), None), "{}"
        )
        adapter.install()
        stack.callback(adapter.uninstall)
        yield _Meter(Trial(model, adapter), decoder, ropes)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """The last bits of torch's sums depend on how many threads share them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _limit(layers: list[Layer], dtype: str) -> float:
    """That of the coarsest format, or 0 if none needs measuring."""
    formats = {format for layer in layers for format in (layer.format, layer.value_format)}
    return max((_LIMITS.get(format or "", 0) for format in formats - {dtype}), default=0)


def checked_layers(
    model: Any,
    decoder: Any,
    layers: list[Layer],
    *,
    calibrate: bool | None,
    may_widen: bool,
    **slide: Any,
) -> list[Layer]:
    """The layers to use in place of those that were asked for. `slide` has `window` and `sinks`."""
    if calibrate and not any(layer.format in COMPRESSED for layer in layers):
        raise InvalidArgument(
            f"calibrate=True is for keys in {', '.join(COMPRESSED)}; choose one as `format`"
        )
    name, dtype = type(model).__name__, FORMATS[decoder.dtype]
    limit = _limit(layers, dtype)
    if calibrate is False or not limit:
        return layers
    ropes = None if slide["window"] is None else [layer.rope for layer in layers]
    # On a CPU, float32 is the fastest type, and its own rounding adds nothing to the figures.
    widens = decoder.device.type == "cpu" and dtype != "float32" and can_widen(decoder)
    with ExitStack() as stack:
        for attempt in dict.fromkeys([widens, False]):
            try:
                meter = stack.enter_context(_measuring(model, decoder, ropes, attempt, **slide))
                break
            except Exception as error:  # Such a model may still run well on real text.
                failure = f"pagedkv could not measure what its formats cost {name}: {error}"
        else:
            if calibrate:
                raise InvalidArgument(f"{failure}; leave `calibrate` out")
            warnings.warn(f"{failure}; try handle.check() on a text", stacklevel=3)
            return layers

        before = None if calibrate else meter.kl(layers)
        if before is not None and before < limit / _NOISE:
            return layers
        stack.enter_context(_on_one_thread())
        if before is not None and before < limit * _NOISE and (before := meter.kl(layers)) <= limit:
            return layers
        chosen, after = _improved(meter, layers, limit, may_widen)
        if chosen != layers:
            _log_change(name, layers, chosen, before, after)
        if after > limit:
            remedy = _remedy(meter, layers, chosen, dtype)
            warnings.warn(
                f"pagedkv's formats change {name}'s predictions much: the KL divergence on sample "
                f"tokens is {after:.2g}; call enable() with {remedy}",
                stacklevel=3,
            )
    return chosen


def _improved(
    meter: _Meter, layers: list[Layer], limit: float, may_widen: bool
) -> tuple[list[Layer], float]:
    """Calibrates, and then gives wider keys to some layers if that is not enough."""
    samples = {i: each for i, each in meter.samples().items() if layers[i].format in COMPRESSED}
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


def _remedy(meter: _Meter, asked: list[Layer], chosen: list[Layer], dtype: str) -> str:
    """The smallest formats that were measured to cost little, or else the model's own."""
    for keys, values in _REMEDIES:
        other = [with_formats(layer, keys, values) for layer in chosen]
        if bits_per_value(other) >= bits_per_value(chosen) and meter.kl(other) <= _LIMITS["int8"]:
            break
    else:
        keys = values = dtype
        other = []
    names_values = any(layer.value_format != layer.format for layer in [*asked, *other])
    return f"format={keys!r}" + f", value_format={values!r}" * names_values


def _log_change(
    name: str, asked: list[Layer], chosen: list[Layer], before: float | None, after: float
) -> None:
    wider = {i: layer.format for i, layer in enumerate(chosen) if layer.format != asked[i].format}
    message = f"pagedkv calibrated {name}'s keys"
    if wider:
        message += f", and stores those of layers {list(wider)} as {next(iter(wider.values()))}"
    message += f". At {bits_per_value(chosen):.3g} bits a value, the KL divergence on sample tokens"
    message += f" is {after:.2g}" if before is None else f" falls from {before:.2g} to {after:.2g}"
    # Python shows no lower level by default, and the user should see what was not asked for.
    level = logging.INFO if before is None and not wider else logging.WARNING
    logging.getLogger("pagedkv").log(level, "%s.", message)
