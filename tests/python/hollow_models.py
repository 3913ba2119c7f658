"""Runs Transformers models of any size without their weights, to see what they cache.

Every weight is one zero seen through strides of 0, and products with weights are skipped. All else
is the model's own code on real tensors, so each shape in its cache is the true one.
"""

import contextlib
import functools
import importlib
from unittest import mock

import torch
import transformers

TOKENS = 3


@functools.cache
def _zeros(shape, dtype):
    return torch.zeros((), dtype=dtype).expand(shape)


def _zeros_like_product(x, width):
    return x.new_zeros(*x.shape[:-1], width)


@contextlib.contextmanager
def _without_products():
    with (
        mock.patch.multiple(
            torch.nn.functional,
            linear=lambda x, weight, bias=None: _zeros_like_product(x, len(weight)),
            embedding=lambda ids, weight, *_: torch.zeros(*ids.shape, weight.shape[1]),
        ),
        mock.patch("torch.addmm", lambda bias, x, weight: _zeros_like_product(x, len(bias))),
        mock.patch.object(transformers.PreTrainedModel, "init_weights", lambda model: None),
        mock.patch.object(torch.nn.Linear, "reset_parameters", lambda module: None),
        mock.patch.object(torch.nn.Embedding, "reset_parameters", lambda module: None),
        torch.no_grad(),
    ):
        yield


def _builder(config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    models = (
        model for name, model in vars(module).items() if name.endswith(("TextModel", "4Model"))
    )
    return next(model for model in models if model.config_class is type(config))._from_config


def hollow_model(config):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with _without_products(), torch.device("meta"):
        model = _builder(config)(config, dtype=torch.float32, **options)
    for module in model.modules():
        kind = type(module).__name__
        if kind == "FalconLinear":
            module.__class__ = torch.nn.Linear
        if kind.endswith("Experts") and not kind.endswith("ParallelExperts"):
            module.forward = lambda x, *_, **__: x
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = _zeros(tensor.shape, tensor.dtype)
    return model.eval()


def _tensors_in(value):
    if isinstance(value, torch.Tensor) and value.ndim > 1:
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _tensors_in(item)


def cached_elements(model):
    """The numbers that a pass leaves in the model's cache for each token, in all of its tensors."""
    with _without_products():
        output = model(input_ids=torch.full((1, TOKENS), 5), use_cache=True)
    cache = output.past_key_values
    layers = getattr(cache, "self_attention_cache", cache).layers
    tensors = [tensor for layer in layers for tensor in _tensors_in(vars(layer))]
    (length,) = {tensor.shape[-2] for tensor in tensors}
    assert length >= TOKENS  # CPM-Ant puts tokens of its own first.
    return sum(tensor.numel() for tensor in tensors) // length
