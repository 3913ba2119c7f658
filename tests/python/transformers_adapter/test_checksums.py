"""When the weights of a model that is not tiny are read, and that no change to them is missed."""

import copy
import functools
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from test_prefix_reuse import CHANGES, attention
from tiny_models import assert_generates_like, build, computed, enabled, generate, prompt

import pagedkv
from pagedkv.transformers import _checksum

LONG = {"max_new_tokens": 10}


@functools.cache
def large():
    """Just over the size below which the weights are always read first."""
    return build("llama", intermediate_size=22_000, initializer_range=0.05)


@pytest.fixture
def events():
    """Gets "read" for each checksum."""
    log, plain = [], _checksum._summary
    with patch.object(_checksum, "_summary", lambda *a: log.append("read") or plain(*a)):
        yield log


def trace(model, events, ids, **options):
    events.clear()
    generate(model, ids, logits_processor=[lambda _, x: events.append("token") or x], **options)
    return list(events)


def test_a_new_prompt_is_answered_first_and_a_known_one_waits_for_the_checksum(events):
    model, handle = enabled(large())
    assert trace(model, events, prompt(12), **LONG) == ["token"] * 10 + ["read"]
    assert trace(model, events, prompt(12), **LONG) == ["read"] + ["token"] * 10
    assert trace(model, events, prompt(40), **LONG)[0] == "read"
    assert handle.cache.stats().hit_tokens >= 11 + 12


def test_a_very_small_call_reads_and_keeps_nothing_until_it_comes_again(events):
    model, _ = enabled(large())
    assert trace(model, events, prompt(12), max_new_tokens=1) == ["token"]
    assert [computed(model, prompt(12)) for _ in range(2)] == [12, 1]


@pytest.mark.parametrize(
    ("length", "new_tokens", "is_kept"),
    [(5, 8, True), (8, 7, True), (7, 7, False), (56, 1, True), (55, 1, False)],
)
def test_a_call_is_kept_from_64_tokens_of_work_with_8_for_each_new_one(length, new_tokens, is_kept):
    model, _ = enabled(large())
    generate(model, prompt(length), max_new_tokens=new_tokens)
    assert computed(model, prompt(length)) == (1 if is_kept else length)


@torch.no_grad()
def test_a_very_small_call_that_can_skip_nothing_never_reads(events):
    model, _ = enabled(large())
    events.clear()
    for _ in range(2):
        model(prompt(12))
    assert events == []


def test_rows_that_open_alike_share_their_opening_the_first_time():
    model, _ = enabled(large())
    rows = torch.cat([torch.cat([prompt(20), torch.tensor([[i, i]])], dim=1) for i in (1, 2)])
    assert computed(model, rows) == 20 + 2 + 2


def through_numpy(model):
    attention(model).v_proj.weight.detach().numpy()[0] += 1


KEPT_SHAPES = {name: change for name, change in CHANGES.items() if name != "loaded_weights"} | {
    "in_place": lambda m: attention(m).v_proj.weight.detach().mul_(2),
    "through_numpy": through_numpy,
}


@pytest.mark.parametrize("change", KEPT_SHAPES)
def test_a_change_is_noticed_before_a_hit_and_leaves_nothing_under_the_old_weights(change):
    changed = copy.deepcopy(large())
    model, _ = enabled(large())
    generate(model, prompt(20, seed=1), **LONG)
    original = copy.deepcopy((model.state_dict(), model.model.rotary_emb.inv_freq))
    parts = attention(model).scaling, attention(model).v_proj
    for each in model, changed:
        KEPT_SHAPES[change](each)
    assert_generates_like(model, changed, prompt(20), **LONG)  # It is new, so it does not wait.
    assert_generates_like(model, changed, prompt(20, seed=1), **LONG)

    attention(model).scaling, attention(model).v_proj = parts
    for name, parameter in model.named_parameters():
        parameter.data.copy_(original[0][name])
    model.model.rotary_emb.inv_freq.copy_(original[1])
    assert_generates_like(model, large(), prompt(20), **LONG)
    assert computed(model, prompt(20)) == 1


def test_a_generate_that_is_interrupted_is_checked_all_the_same():
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    model, _ = enabled(large())
    weight = attention(model).v_proj.weight.data
    weight.neg_()
    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt(20), logits_processor=[interrupt], **LONG)
    weight.neg_()
    assert_generates_like(model, large(), prompt(20))


@pytest.mark.parametrize("by_position", [False, True])
def test_weights_that_are_restored_as_soon_as_a_stream_ends(by_position, events):
    model, _ = enabled(large())
    weight = attention(model).v_proj.weight.data
    streamer = SimpleNamespace(put=lambda _: events.append("put"), end=weight.neg_)
    weight.neg_()
    events.clear()
    if by_position:
        model.generate(prompt(20), *[None] * 6, streamer, **LONG)
    else:
        generate(model, prompt(20), streamer=streamer, **LONG)
    assert events == ["put", "put", "read"] + ["put"] * 9  # The prompt comes first.
    assert_generates_like(model, large(), prompt(20))


def test_autocast_around_forward_alone_keeps_its_prefixes():
    model, _ = enabled(large())
    model.forward = functools.wraps(model.forward)(torch.autocast("cpu")(model.forward))
    for seed in (1, 2):
        generate(model, prompt(20, seed), **LONG)
    assert computed(model, prompt(20, seed=2)) == 1


def test_with_a_store_the_checksum_comes_first(events, tmp_path):
    model, _ = enabled(large(), stores=[pagedkv.DirectoryStore(tmp_path)])
    assert trace(model, events, prompt(12), max_new_tokens=1) == ["read", "token"]


@pytest.mark.parametrize("make", [large, lambda: build("llama")], ids=["large", "tiny"])
def test_frozen_weights_are_not_read_again_and_settings_still_count(make, events):
    reference = copy.deepcopy(make())
    model, _ = enabled(reference, frozen=True)
    events.clear()
    assert [computed(model, prompt(12)) for _ in range(2)] == [12, 1]
    attention(model).scaling = attention(reference).scaling = 1.0
    assert_generates_like(model, reference, prompt(12))
    assert events == []


def test_frozen_weights_have_the_same_keys_in_a_store(tmp_path):
    hits = []
    for frozen in (False, True):
        stores = [pagedkv.DirectoryStore(tmp_path)]
        model, handle = enabled(build("llama"), stores=stores, frozen=frozen)
        with handle:
            generate(model, prompt(70))
        hits.append(handle.cache.stats().hit_tokens)
    assert hits[0] == 0 and hits[1] >= 64


def test_a_broken_promise_that_torch_has_recorded_is_noticed():
    model, _ = enabled(build("llama"), frozen=True)
    generate(model, prompt(12))
    other = build("llama", seed=1)
    model.load_state_dict(other.state_dict())
    assert_generates_like(model, other, prompt(12))
