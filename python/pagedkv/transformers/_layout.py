"""What the adapter knows of a model's layers and states."""

import functools
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from pagedkv import Layer, Rope, State
from pagedkv.transformers._masks import CausalMask
from pagedkv.transformers._numbering import Numbering

FORMATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

# ("conv" or "recurrent", the model's layer index, the index of the state within that layer)
StateKey = tuple[str, int, int]


class Resuming(Enum):
    """When a model's recurrent layers go on from their state. Mamba's scan starts from zeros."""

    ALWAYS = auto()
    IF_ASKED = auto()  # If they are asked for the state after each token.
    ONLY_DECODING = auto()  # Only in a pass of one token.


@dataclass(frozen=True)
class AttentionCall:
    """One attention call of a forward pass, and so one layer of the cache."""

    module: Any
    query_heads: int
    keys: torch.Tensor  # As they would be stored: [kv_heads, tokens, dim].
    value_dim: int
    mask: CausalMask
    latent: bool
    shares: int | None

    def layer(self, rope: Rope | None, **storage: Any) -> Layer:
        return Layer(
            query_heads=self.query_heads,
            kv_heads=self.keys.shape[0],
            head_dim=self.keys.shape[2],
            value_dim=self.value_dim,
            window=self.mask.window,
            chunk=self.mask.chunk,
            latent=self.latent,
            shares=self.shares,
            rope=rope,
            **storage,
        )


@dataclass(frozen=True)
class Layout:
    attention_calls: list[AttentionCall]
    states: dict[StateKey, torch.Tensor]  # An example of each, without the batch dimension.
    hidden: torch.Tensor  # An example of one token's last hidden state.
    output_type: type
    output_names: frozenset[str]  # The fields that a pass may fill.
    layer_count: int  # As Transformers' cache counts them.
    by_column: bool = False  # Whether results depend on the length that its cache reports.
    cut_window: int | None = None  # A window that stock's cache applies and the model's mask lacks.
    resuming: Resuming = Resuming.ALWAYS
    numbering: Numbering | None = Numbering.BY_COLUMN  # None if it has a way of its own.
    pad: int | None = None
    skips_pad_itself: bool = False  # It takes no positions, and pad tokens in a pass do not count.
    encoder_width: int | None = None  # Of the states that its cross-attention takes, if it has any.
    cross_layers: dict[int, int] = field(default_factory=dict)  # By the id of the module.

    @property
    def forgets(self) -> bool:
        """Whether going back needs more than dropping tokens."""
        return bool(self.states) or any(mask.reach for mask in self.masks)

    @functools.cached_property
    def masks(self) -> set[CausalMask]:
        return {call.mask for call in self.attention_calls}

    def state_specs(self) -> list[State]:
        return [State(state.shape, state.dtype) for state in self.states.values()]


def has_plain_expansion(module: Any) -> bool:
    """Whether a latent layer's keys and values are just its latent times one matrix."""
    expansion = getattr(module, "kv_b_proj", None)
    return type(expansion) is torch.nn.Linear and expansion.bias is None


def vocabulary_size(decoder: Any) -> int:
    """The rows of the embedding, of which a config may give another count."""
    return len(decoder.get_input_embeddings().weight)


def fixed_integers(bound: int, *shape: int) -> torch.Tensor:
    """They look random, are the same on every call, and leave the global random state alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(bound, shape, generator=generator, device="cpu")
