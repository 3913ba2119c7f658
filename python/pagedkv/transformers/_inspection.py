"""Finds a model's decoder and its layout, and refuses a model that cannot be served exactly."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from pagedkv import InvalidArgument, Rope
from pagedkv.transformers import _self_check
from pagedkv.transformers._device import device_of
from pagedkv.transformers._dispatch import misuse_in
from pagedkv.transformers._layout import FORMATS, Layout
from pagedkv.transformers._probe import probe, probe_with_encoder, with_numbering
from pagedkv.transformers._rotary import ranked_ropes, stable_length
from pagedkv.transformers._sample_encoder import WithSampleEncoder

_TRIAL_FAILED = "it did not get through a trial on a few tokens of text, with pagedkv as its cache"


@contextmanager
def naming(model: Any) -> Iterator[None]:
    """Turns whatever goes wrong while trying a model out into a refusal of that model."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, InvalidArgument) else _TRIAL_FAILED
        reason = misuse_in(error) or reason
        raise InvalidArgument(
            f"pagedkv cannot serve {type(model).__name__} (model type "
            f"{model.config.model_type}): {reason}. The model is unchanged."
        ) from error


def _decoder_of(model: Any) -> Any:
    """The part below the head. What `get_decoder` gives may have a head or an encoder too."""
    decoder = model.get_decoder()
    if decoder is model:
        decoder = next((m for m in model.children() if isinstance(m, PreTrainedModel)), None)
    if not isinstance(decoder, PreTrainedModel):
        raise InvalidArgument("it has no separate decoder")
    part: Any = decoder
    has_encoder = model.config.is_encoder_decoder and part.get_decoder() is not part
    return _decoder_of(part) if has_encoder or part.get_output_embeddings() is not None else part


def checked_decoder(model: Any, window: int | None) -> Any:
    decoder = _decoder_of(model)
    device_of(list(decoder.parameters()))
    # Its kernels are found by that setting's name, which a served call changes.
    if is_flash_attention_requested(decoder.config):
        raise InvalidArgument(
            f"it uses {decoder.config._attn_implementation}, but pagedkv computes attention "
            "itself; call model.set_attn_implementation('eager') first"
        )
    if decoder.dtype not in FORMATS:
        raise InvalidArgument(f"it computes in {decoder.dtype}, not float32, float16 or bfloat16")
    limit = stable_length(decoder.config)
    if window is not None and limit is not None and window > limit:
        raise InvalidArgument(f"window={window} exceeds {limit}, where its rotary scaling starts")
    return decoder


def inspected(
    model: Any, decoder: Any, window: int | None
) -> tuple[Layout, list[Rope | None] | None]:
    if model.config.is_encoder_decoder:
        return with_numbering(decoder, _inspect_with_encoder(model, decoder, window)), None
    layout = probe(decoder)
    ropes = None if window is None else ranked_ropes(decoder, layout)
    if layout.states and stable_length(decoder.config) is not None:
        raise InvalidArgument("it has both recurrent layers and a rope_type that depends on length")
    if _self_check.is_needed(decoder):
        _self_check.self_check(model, decoder, _absorbed(layout))
        layout = with_numbering(decoder, layout)
    # Its caller may bring an encoder's states. If this fails, such a call is left to stock.
    with suppress(InvalidArgument, RuntimeError, ValueError, TypeError, AttributeError):
        crossed = _inspect_with_encoder(model, decoder, window)
        layout = replace(layout, cross_layers=crossed.cross_layers)
    return layout, ropes


def _inspect_with_encoder(model: Any, decoder: Any, window: int | None) -> Layout:
    if window is not None:
        raise InvalidArgument("`window` is for models without an encoder")
    layout = probe_with_encoder(decoder)
    alone = WithSampleEncoder(model, decoder, layout.encoder_width)
    _self_check.self_check(alone, decoder, _absorbed(layout))
    return layout


def _absorbed(layout: Layout) -> set[int]:
    return {id(call.module.kv_b_proj.weight) for call in layout.attention_calls if call.latent}
