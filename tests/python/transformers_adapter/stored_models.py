"""The models behind `version1`, a store that the first release filled through `enable`.

That release wrote it by running this file. No later one may write it again.
"""

from pathlib import Path

import tiny_models
import torch

import pagedkv
from pagedkv.transformers import enable

FOLDER = Path(__file__).with_name("version1")
TRANSFORMERS = "5.27.1"
KINDS = ["llama", "lfm2"]
PROMPT = torch.arange(70)[None] * 7 % 95 + 1


def build(kind):
    """Its values are whole numbers over 64, so that every machine has the same bits."""
    model = tiny_models.build(kind, num_key_value_heads=1)
    model.set_attn_implementation("sdpa")
    for number, tensor in enumerate([*model.parameters(), *model.buffers()]):
        values = (torch.arange(tensor.numel()) ** 2 + number) % 37 - 18
        tensor.data.copy_(values.view(tensor.shape) / 64)
    return model


if __name__ == "__main__":
    for kind in KINDS:
        model = build(kind)
        handle = enable(model, stores=[pagedkv.DirectoryStore(FOLDER)])
        tiny_models.generate(model, PROMPT, max_new_tokens=1)
        handle.disable()
