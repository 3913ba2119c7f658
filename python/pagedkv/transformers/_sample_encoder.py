"""Runs a decoder that has cross-attention on text alone, as the checks in `enable` need to."""

from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from pagedkv.transformers._probe import ShiftedCache, ShiftedPair, sample_encoder_output


class WithSampleEncoder(torch.nn.Module, GenerationMixin):
    """A model's decoder and head, with fixed random states in the place of its encoder."""

    def __init__(self, model: Any, decoder: Any, encoder_width: int | None) -> None:
        super().__init__()
        self.config, self.generation_config = decoder.config, model.generation_config
        self.decoder, self.head = decoder, model.get_output_embeddings() or torch.nn.Identity()
        assert encoder_width is not None
        self.encoder_width = encoder_width
        self.training = False

    def forward(self, *, cache: Any = None, logits_to_keep: int = 0, **inputs: Any) -> Any:
        if isinstance(cache, ShiftedCache):
            cache = ShiftedPair(cache)
        encoded = sample_encoder_output(self.decoder, len(inputs["input_ids"]), self.encoder_width)
        output = self.decoder(**inputs, **encoded, cache=cache)
        logits = self.head(output.last_hidden_state[:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, cache=output.cache)
