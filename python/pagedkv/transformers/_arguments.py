"""Sorts a call's arguments into those that are served, passed on, or beyond pagedkv."""

from dataclasses import dataclass
from typing import Any

import torch

from pagedkv.transformers._batch import PER_TOKEN_INPUTS
from pagedkv.transformers._encoder import EncoderOutput
from pagedkv.transformers._errors import Unservable
from pagedkv.transformers._hooks import tensors_in
from pagedkv.transformers._identity import is_plain

# The adapter deals with these itself.
_HANDLED = frozenset(
    {
        *PER_TOKEN_INPUTS,
        "attention_mask",
        "cache",
        "is_causal",
        "logits_to_keep",
        "output_hidden_states",
        "return_dict",
        "use_cache",
    }
)
# Callers pass these along for the loss or for an outer model. A decoder reads one only if its
# signature names it.
_FOR_OTHERS = frozenset(
    {"cache_position", "mm_token_type_ids", "num_items_in_batch", "shift_labels"}
)
# Attention functions read these from the keywords that reach them. Their others are tensors.
_FOR_ATTENTION = frozenset({"max_length_k", "max_length_q", "sliding_window", "softcap"})


def option(named: dict[str, Any], config: Any, name: str, default: bool = False) -> Any:
    value = named.get(name)
    return getattr(config, name, default) if value is None else value


@dataclass(frozen=True, slots=True)
class DecoderArguments:
    inputs: dict[str, torch.Tensor]  # They have an entry for each token, so passes split them.
    options: dict[str, Any]  # Each pass gets them as they are.
    variant: str  # Those of the options that might change a result.
    encoded: EncoderOutput | None

    @staticmethod
    def of(
        named: dict[str, Any], parameters: frozenset[str], config: Any, has_cross: bool
    ) -> "DecoderArguments":
        """`parameters` are the names in the decoder's signature."""
        encoded = None
        if has_cross and named.get("encoder_hidden_states") is not None:
            named = dict(named)
            states = named.pop("encoder_hidden_states")
            encoded = EncoderOutput(states, named.pop("encoder_attention_mask", None))
        if not option(named, config, "is_causal", default=True):
            raise Unservable("it has is_causal=False")
        if option(named, config, "output_attentions"):
            raise Unservable("it asks for `output_attentions`, and no weights are ever formed")
        options = {
            name: value
            for name, value in named.items()
            if name not in _HANDLED and _is_passed_on(name, value, name in parameters)
        }
        settings = sorted(x for x in options.items() if x[1] is not False and is_plain(x[1]))
        options["output_hidden_states"] = option(named, config, "output_hidden_states")
        return DecoderArguments(
            {name: named[name] for name in PER_TOKEN_INPUTS if named.get(name) is not None},
            options | {"use_cache": True, "return_dict": True},
            f"/{settings}" if settings else "",
            encoded,
        )


def _is_passed_on(name: str, value: Any, is_declared: bool) -> bool:
    if _is_empty(value) or (name in _FOR_OTHERS and not is_declared):
        return False
    if value is False:
        return True
    if name.startswith("output_"):
        raise Unservable(f"it asks for `{name}`, which pagedkv does not collect")
    if name in _FOR_ATTENTION:
        raise Unservable(f"`{name}` changes attention")
    if tensors_in(value) or (is_declared and not is_plain(value)):
        raise Unservable(
            f"its decoder is given `{name}`, such as an image or the bounds of packed rows, which "
            "pagedkv cannot divide among the tokens"
        )
    return True


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return value is None or (isinstance(value, list | tuple) and not value)
