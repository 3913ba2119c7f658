"""torch.compile and the other tracers. The tests of tools run the real compiler."""

import pytest
import torch
from tiny_models import (
    assert_close,
    assert_generates_like,
    build,
    enabled,
    left_padded,
    prompt,
    stock,
    warning_once,
)

from pagedkv.transformers import enable


@pytest.fixture
def graphs():
    """Gets the code of each graph that `graphs.backend` is given."""

    class Graphs(list):
        def backend(self, graph, _):
            self.append(graph.code)
            return graph.forward

    torch.compiler.reset()
    # Past that limit a model runs uncompiled, and its results would not show it.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield Graphs()
    torch.compiler.reset()


def compiled(kind, order, **options):
    model = build(kind)
    if order == "before":
        model.forward = torch.compile(model.forward, **options)
    handle = enable(model)
    if order == "after":
        model.forward = torch.compile(model.forward, **options)
    if order == "module":
        model.compile(**options)
    return model, handle


@pytest.mark.parametrize(
    ("kind", "order"),
    [("llama", "before"), ("llama", "after"), ("gemma2", "module"), ("lfm2", "after")],
)
def test_a_compiled_model_runs_on_pagedkv_with_attention_in_its_graph(kind, order, graphs):
    model, handle = compiled(kind, order, backend=graphs.backend)
    batch = left_padded([prompt(20), prompt(7, seed=1)])
    for _ in ("cold", "warm"):
        assert_generates_like(model, stock(kind), **batch)
    assert handle.cache.stats().hit_tokens == 19 + 6
    assert any("pagedkv._step_attend" in code and "linear" in code for code in graphs)
    count = len(graphs)
    assert_generates_like(model, stock(kind), **batch, max_new_tokens=20)
    assert len(graphs) == count


@pytest.mark.parametrize("order", ["before", "after", "module"])
def test_new_lengths_need_no_new_graphs(order, graphs):
    model, _ = compiled("llama", order, backend=graphs.backend)
    for length in (12, 13, 40):
        assert_generates_like(model, stock("llama"), prompt(length, seed=length), max_new_tokens=12)
    # As in stock, there is one for the first prompt, one for any prompt, and one for decoding.
    assert sum("pagedkv._step_attend" in code for code in graphs) == 3


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_a_full_graph_is_left_to_stock(order, options, graphs):
    model, handle = compiled("llama", order, backend=graphs.backend, fullgraph=True)
    with warning_once("fullgraph|StaticCache"):
        assert_generates_like(model, stock("llama"), prompt(9), max_new_tokens=3, **options)
    assert graphs and handle.cache.stats().lookup_tokens == 0


def test_training_stays_one_graph(graphs):
    model, _ = compiled("llama", "after", backend=graphs.backend)
    actual, expected = (m(prompt(9), labels=prompt(9)).loss for m in (model, stock("llama")))
    assert_close(actual, expected)
    assert len(graphs) == 1


def test_layers_that_are_compiled_one_by_one(graphs):
    model, handle = enabled(stock("llama"))
    for layer in model.model.layers:
        layer.compile(backend=graphs.backend)
    assert_generates_like(model, stock("llama"), prompt(9), max_new_tokens=3)
    assert graphs and handle.cache.stats().cached_bytes > 0


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def test_the_model_itself_can_be_exported():
    model, _ = enabled(stock("llama"))
    exported = torch.export.export(model, (prompt(9),), {"use_cache": False}).module()
    ids = prompt(9, seed=1)
    assert_close(exported(ids, use_cache=False).logits, stock("llama")(ids).logits)


@torch.no_grad()
def test_an_exported_model_holds_no_cached_result():
    model, _ = enabled(stock("llama"))
    with warning_once("traced as one graph"):
        traced = torch.export.export(Logits(model), (prompt(9),)).module()
    assert_close(traced(prompt(9, seed=1)), stock("llama")(prompt(9, seed=1)).logits)
