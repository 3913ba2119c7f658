"""Calls that read more logits than the last."""

import copy

import pytest
import torch
from tiny_models import (
    HYBRIDS,
    assert_close,
    assert_generates_like,
    build,
    computed,
    counting_tokens,
    enabled,
    left_padded,
    prompt,
    stock,
)

import pagedkv

CONTEXT = prompt(100)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def text(seed):
    ending = prompt(8, seed)
    ending[0, 0] = seed + 1
    return torch.cat([CONTEXT, ending], dim=1)


def score(model, reference, input_ids, **options):
    """Compares the logits with the reference's, and returns how many tokens were computed."""
    with counting_tokens(model) as passes:
        actual = model(input_ids, **options).logits
    assert_close(actual, reference(input_ids, **options).logits)
    return sum(passes)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "deepseek_v3"])
def test_each_ending_computes_only_its_own_tokens(kind):
    model, _ = enabled(stock(kind), keep_hidden=True)
    assert [score(model, stock(kind), text(seed)) for seed in (1, 2, 3, 1)] == [108, 8, 8, 1]
    assert computed(model, text(4)) == 8


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_recurrent_model_learns_from_the_second_ending_where_they_part(kind):
    model, _ = enabled(stock(kind), keep_hidden=True)
    assert [score(model, stock(kind), text(seed)) for seed in (1, 2, 3, 1)] == [108, 108, 8, 1]


def test_without_the_option_every_token_is_computed():
    model, _ = enabled(stock("llama"))
    assert [score(model, stock("llama"), text(seed)) for seed in (1, 2)] == [108, 108]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
def test_rows_of_a_batch_share_their_context(kind):
    model, _ = enabled(stock(kind), keep_hidden=True)
    assert score(model, stock(kind), torch.cat([text(1), text(2), text(1), text(3)])) == 100 + 3 * 8


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_get_cached_hidden_states_in_their_own_columns(side):
    model, _ = enabled(stock("llama"), keep_hidden=True)
    model(CONTEXT)
    rows = [text(1), CONTEXT[:, :40]]
    batch = left_padded(rows if side == "left" else [row.flip(1) for row in rows])
    if side == "right":
        batch = {name: x.flip(1) for name, x in batch.items()}
    positions = (batch["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    with counting_tokens(model) as passes:
        logits = model(**batch, position_ids=positions).logits
    assert sum(passes) == 8 + 1
    for row, actual, mask in zip(rows, logits, batch["attention_mask"], strict=True):
        assert_close(actual[mask == 1], stock("llama")(row).logits[0])


def test_a_fork_of_a_cache_finds_what_another_fork_computed():
    model, _ = enabled(stock("llama"), keep_hidden=True)
    cache, counts = model(CONTEXT[:, :50]).cache, []
    for seed in (1, 2):
        with counting_tokens(model) as passes:
            actual = model(text(seed)[:, 50:], cache=copy.deepcopy(cache)).logits
        assert_close(actual, stock("llama")(text(seed)).logits[:, 50:])
        counts.append(sum(passes))
    assert counts == [58, 8]


def test_generated_and_drafted_tokens_keep_their_hidden_states_too():
    model, _ = enabled(stock("gemma2"), keep_hidden=True)
    ids = prompt(15).repeat(1, 2)
    sequences = model.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=4)
    assert score(model, stock("gemma2"), sequences) == 1


def test_with_a_window_the_tokens_up_to_its_size_are_reused():
    reference, _ = enabled(stock("llama"), window=64, reuse=False)
    model, _ = enabled(stock("llama"), window=64, keep_hidden=True)
    score(model, reference, CONTEXT[:, :60])
    assert score(model, reference, text(1)) == 108 - 60


def test_a_new_cache_scores_from_a_store(tmp_path):
    counts = []
    for seed in (1, 2):
        stores = [pagedkv.DirectoryStore(tmp_path)]
        model, handle = enabled(stock("gemma2"), keep_hidden=True, stores=stores)
        with handle:
            counts.append(score(model, stock("gemma2"), text(seed)))
    assert counts == [108, 108 - 64]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hidden_states_come_back_to_the_bit_whatever_the_format_of_the_keys(dtype):
    model, _ = enabled(build("llama", hidden_size=40).to(dtype), keep_hidden=True, format="int4")
    cold, warm = (model(CONTEXT).logits for _ in range(2))
    assert cold[:, :-1].equal(warm[:, :-1])


def test_a_loss_reuses_its_context_unless_padding_could_enter_it():
    model, _ = enabled(stock("llama"), keep_hidden=True)
    padded = left_padded([text(3), CONTEXT])
    counts = []
    for batch in ({"input_ids": text(1)}, {"input_ids": text(2)}, padded):
        with counting_tokens(model) as passes:
            actual = model(**batch, labels=batch["input_ids"]).loss
        assert_close(actual, stock("llama")(**batch, labels=batch["input_ids"]).loss)
        counts.append(sum(passes))
    assert counts == [108, 8, 2 * 108]


def test_the_hidden_states_of_all_layers_are_computed_again():
    model, _ = enabled(stock("llama"), keep_hidden=True)
    model(CONTEXT)
    actual, expected = (m(CONTEXT, output_hidden_states=True) for m in (model, stock("llama")))
    assert_close(actual.hidden_states, expected.hidden_states)


MASK = torch.arange(108) >= torch.tensor([[99], [104]])


@pytest.mark.parametrize(
    ("index", "count"),
    [
        (torch.tensor([105, 99]), 2 * 9),
        (torch.tensor([-3, -1]), 2 * 3),
        (torch.tensor([[99, 100], [107, 104]]), 9 + 4),
        (MASK, 9 + 4),
        (MASK[1], 2 * 4),
        (torch.tensor([0]), 2 * 108),
    ],
)
def test_a_tensor_of_logits_to_keep_reuses_all_before_its_first_column(index, count):
    model, _ = enabled(stock("llama"))
    ids = torch.cat([text(1), text(2)])
    model(ids)
    assert score(model, stock("llama"), ids, logits_to_keep=index) == count


def without_logits_to_keep():
    model = build("llama")

    class Old(type(model)):
        def forward(self, input_ids, attention_mask=None, cache=None, **options):
            assert "logits_to_keep" not in options
            return super().forward(input_ids, attention_mask, cache=cache, **options)

    model.__class__ = Old
    return model


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}, {"num_beams": 2}])
def test_a_forward_without_logits_to_keep_reuses_prefixes_in_generate(options):
    reference, ids = without_logits_to_keep(), prompt(15).repeat(1, 2)
    model, handle = enabled(reference)
    for _ in ("cold", "warm"):
        assert_generates_like(model, reference, ids, **options)
    assert handle.cache.stats().hit_tokens == 29
    assert score(model, reference, ids) == 30


def test_a_hook_sees_every_token_of_each_call_that_is_scored():
    model, _ = enabled(stock("llama"), keep_hidden=True)
    seen = []
    model.model.norm.register_forward_hook(lambda _m, _x, out: seen.append(out.shape[1]))
    for _ in range(2):
        model(CONTEXT)
    assert seen == [100, 100]
