"""Direct calls, caches in the caller's hands, failures, threads and the model's life cycle."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import (
    VOCABULARY,
    assert_close,
    assert_generates_like,
    assert_same,
    build,
    computed,
    enabled,
    from_config,
    generate,
    left_padded,
    prompt,
    stock,
    warning_once,
    word_tokenizer,
)
from transformers import DynamicCache

from binding import run_python
from pagedkv import CannotRewind, InvalidArgument, OutOfPages
from pagedkv.transformers import enable

KINDS = ["llama", "gemma2", "lfm2"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [0, 3, 99, torch.tensor([0, 7])])
@torch.no_grad()
def test_forward_returns_the_logits_asked_for(kind, kept):
    model, handle = enabled(stock(kind))
    expected = stock(kind)(prompt(20), logits_to_keep=kept).logits
    for _ in ("cold", "warm"):
        assert_close(model(prompt(20), logits_to_keep=kept, return_dict=False)[0], expected)
    assert handle.cache.stats().cached_bytes > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_forward_takes_padding_anywhere_without_position_ids(kind):
    model, _ = enabled(stock(kind))
    ids = torch.cat([prompt(6, seed) for seed in range(3)])
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1]])
    actual, expected = (m(ids, attention_mask=mask).logits for m in (model, stock(kind)))
    assert_close(actual[mask == 1], expected[mask == 1])


def test_hidden_states_cover_the_whole_prompt_even_when_it_is_cached():
    model, _ = enabled(stock("llama"))
    generate(model, prompt(20))
    actual, expected = (
        generate(m, prompt(20), output_hidden_states=True, num_beams=2).hidden_states
        for m in (model, stock("llama"))
    )
    assert_close(actual, expected)


def test_columns_that_are_padding_in_every_row():
    model, _ = enabled(stock("llama"))
    ids = torch.nn.functional.pad(prompt(5), (9, 0))
    options = {"attention_mask": (ids != 0).long(), "prefill_chunk_size": 4}
    assert_generates_like(model, stock("llama"), ids, **options)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_training_and_scoring_run_as_without_pagedkv(implementation):
    reference = build("llama")
    reference.set_attn_implementation(implementation)
    model, handle = enabled(reference)
    batch = left_padded([prompt(5), prompt(9)])
    for m in (model, reference):
        m.train()(**batch, labels=batch["input_ids"]).loss.backward()
    assert model.model.embed_tokens.weight.grad.equal(reference.model.embed_tokens.weight.grad)
    with torch.no_grad():
        losses = [m.eval()(**batch, labels=batch["input_ids"]).loss for m in (model, reference)]
    assert losses[0] == losses[1]
    with warning_once("use_cache"):
        assert_generates_like(model, reference, prompt(5), use_cache=False)
    assert handle.cache.stats().lookup_tokens == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_returned_cache_and_its_copies_go_on_independently(kind):
    model, _ = enabled(stock(kind))
    first = generate(model, prompt(20))
    for seed in (1, 2):
        longer = torch.cat([first.sequences, prompt(seed, seed)], dim=1)
        actual = generate(model, longer, cache=copy.deepcopy(first.cache))
        assert_same(actual, generate(stock(kind), longer))
    first.cache.batch_repeat_interleave(2)
    actual = generate(model, longer, cache=first.cache, num_beams=2)
    assert_same(actual, generate(stock(kind), longer, num_beams=2))


@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
def test_a_cache_that_speculated_earlier_holds_no_more_than_one_that_did_not(kind):
    held = []
    for options in ({}, {"prompt_lookup_num_tokens": 3}):
        model, handle = enabled(stock(kind))
        first = generate(model, prompt(10).repeat(1, 2), **options)
        generate(model, first.sequences, cache=first.cache, max_new_tokens=20)
        held.append(handle.cache.stats().used_bytes)
    assert held[1] == held[0]


@torch.inference_mode()
def test_an_empty_cache_of_the_callers_is_filled_in_place_and_can_be_cropped_and_reset():
    model, handle = enabled(stock("llama"))
    cache, ids = DynamicCache(), prompt(12)
    expected = stock("llama")(ids).logits
    model(ids[:, :8], past_key_values=cache)
    assert_close(model(ids[:, 8:], cache=cache).logits, expected[:, 8:])
    cache.crop(-7)
    assert cache.get_seq_length() == 5
    assert_close(model(ids[:, 5:], cache=cache).logits, expected[:, 5:])
    cache.reset()
    assert handle.cache.stats().used_bytes == 0
    assert_close(model(ids, cache=cache).logits, expected)


@torch.no_grad()
def test_cropping_to_where_no_state_was_kept_is_refused_and_changes_nothing():
    model, _ = enabled(stock("lfm2"))
    ids = prompt(12)
    cache = model(ids[:, :10]).cache
    with pytest.raises(CannotRewind):
        cache.crop(-3)
    assert_close(model(ids[:, 10:], cache=cache).logits, stock("lfm2")(ids).logits[:, 10:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "failing_pass"), [(1, 0), (600, 1)])
@torch.no_grad()
def test_an_exception_in_a_layer_leaves_the_cache_as_it_was(kind, length, failing_pass):
    model, _ = enabled(stock(kind))
    ids = prompt(10 + length)
    cache = model(ids[:, :10]).cache
    passes = iter(range(9))

    def interrupt(*_):
        if next(passes) == failing_pass:
            raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(ids[:, 10:], cache=cache)
    assert_close(model(ids[:, 10:], cache=cache).logits, stock(kind)(ids).logits[:, 10:])


def test_a_full_pool_is_an_error_that_holds_no_memory_and_small_requests_go_on():
    model, handle = enabled(stock("llama"), memory="256KiB")
    with pytest.raises(OutOfPages):
        generate(model, prompt(2000))
    assert handle.cache.stats().used_bytes == 0
    for seed in range(4):
        assert_generates_like(model, stock("llama"), prompt(300, seed), max_new_tokens=2)
    assert handle.cache.stats().evicted_pages > 0


def test_threads_share_a_model_while_another_model_runs_too():
    models = {kind: enabled(stock(kind))[0] for kind in ("llama", "lfm2")}
    requests = [(kind, prompt(20 + seed, seed % 2)) for seed in range(4) for kind in models]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda r: generate(models[r[0]], r[1]), requests))
    for (kind, ids), actual in zip(requests, results, strict=True):
        assert_same(actual, generate(stock(kind), ids))


def test_models_that_share_a_config_are_enabled_and_disabled_separately():
    first = build("llama")
    second = from_config(first.config, seed=1)
    second.config = second.model.config = first.config
    for layer in second.model.layers:
        layer.self_attn.config = first.config
    first_handle = enable(first)
    assert_same(generate(second, prompt(9)), generate(stock("llama", seed=1), prompt(9)))
    second_handle = enable(second)
    first_handle.disable()
    assert_same(generate(second, prompt(9)), generate(stock("llama", seed=1), prompt(9)))
    assert_same(generate(first, prompt(9)), generate(stock("llama"), prompt(9)))
    assert second_handle.cache.stats().lookup_tokens == 9


def test_disable_restores_the_model():
    model, handle = enabled(stock("llama"))
    earlier = generate(model, prompt(9))
    handle.disable()
    handle.disable()
    assert model.config._attn_implementation == "eager"
    assert {"forward", "generate"}.isdisjoint(vars(model) | vars(model.model))
    after = generate(model, prompt(9))
    assert type(after.cache) is DynamicCache
    assert_same(after, earlier)
    with pytest.raises(InvalidArgument, match="held by pagedkv"):
        generate(model, earlier.sequences, cache=earlier.cache)


def test_a_second_enable_replaces_the_first_unless_it_fails():
    model, first = enabled(stock("llama"))
    with pytest.raises(InvalidArgument, match="float12"):
        enable(model, format="float12")
    generate(model, prompt(9))
    second = enable(model)
    first.disable()
    assert_generates_like(model, stock("llama"), prompt(5))
    assert [h.cache.stats().lookup_tokens for h in (first, second)] == [9, 5]


def test_a_second_enable_finds_the_first_behind_a_wrapper():
    model, first = enabled(stock("llama"))
    inner = model.forward
    model.forward = lambda **options: inner(**options)
    second = enable(model)
    with torch.no_grad():
        assert_close(model(input_ids=prompt(9)).logits, stock("llama")(prompt(9)).logits)
    assert [h.cache.stats().lookup_tokens for h in (first, second)] == [0, 9]
    assert ", disabled," in repr(first) and ", enabled," in repr(second)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_an_enabled_model_is_a_plain_model_with_its_own_weights(duplicate):
    model, handle = enabled(build("llama"))
    twin = duplicate(model)
    twin.load_state_dict(stock("llama", seed=1).state_dict())
    assert_generates_like(twin, stock("llama", seed=1), prompt(9))
    assert handle.cache.stats().lookup_tokens == 0


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, "float16")],
)
@torch.no_grad()
def test_sixteen_bit_models_and_storage(kind, dtype, storage):
    wide, wide_handle = enabled(stock(kind))
    narrow, handle = enabled(copy.deepcopy(stock(kind)).to(dtype), format=storage)
    exact, actual = wide(prompt(40)), narrow(prompt(40))
    assert handle.cache.stats().used_bytes < wide_handle.cache.stats().used_bytes
    # No worse than twice the error of computing everything in that type without pagedkv.
    rounded = copy.deepcopy(stock(kind)).to(torch.float16 if storage else dtype)(prompt(40))
    assert (actual.logits - exact.logits).norm() < 2 * (rounded.logits - exact.logits).norm()


def test_a_model_that_was_saved_whole_loads_where_there_is_no_pagedkv(tmp_path):
    model, _ = enabled(build("llama"))
    model.model.norm.register_forward_pre_hook(print)
    expected = generate(model, prompt(9), max_new_tokens=2).sequences
    torch.save((model, copy.deepcopy(model)), tmp_path / "models.pt")
    script = f"""
        import torch
        sys.modules["pagedkv"] = None
        for model in torch.load({str(tmp_path / "models.pt")!r}, weights_only=False):
            assert model.config._attn_implementation == "eager"
            output = model.generate(torch.tensor({prompt(9).tolist()}), max_new_tokens=2)
            assert output.tolist() == {expected.tolist()}
    """
    run_python(script, prelude="")


def test_leaving_with_disables():
    model = build("llama")
    with enable(model) as handle:
        generate(model, prompt(9))
        assert handle.cache.stats().cached_bytes > 0
    assert ", disabled," in repr(handle)
    assert type(generate(model, prompt(9)).cache) is DynamicCache


def test_stop_strings_and_their_tokenizer():
    words = [f"w{i}." if i % 5 == 1 else f"w{i}" for i in range(1, VOCABULARY)]
    tokenizer = word_tokenizer(["abcdef", *words])  # Transformers encodes that word to try it out.
    options = {"stop_strings": ["."], "tokenizer": tokenizer, "max_new_tokens": 40}
    model, handle = enabled(stock("llama"))
    expected = generate(stock("llama"), prompt(9), **options)
    assert len(expected.logits) < 40
    for _ in ("cold", "warm"):
        assert_same(generate(model, prompt(9), **options), expected)
    assert handle.cache.stats().hit_tokens == 8


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(5)},
        {"cache_position": torch.arange(3)},
        {"images": {"image": None}, "output_router_logits": False, "tracer": object()},
        {"request_name": "first"},
    ],
    ids=lambda options: next(iter(options)),
)
@torch.no_grad()
def test_an_argument_that_cannot_change_attention_is_served_even_with_a_held_cache(options):
    model, _ = enabled(stock("llama"))
    ids = prompt(12)
    actual = model(ids[:, 9:], cache=model(ids[:, :9]).cache, **options).logits
    assert_close(actual, stock("llama")(ids).logits[:, 9:])


@torch.no_grad()
def test_each_value_of_a_setting_that_the_decoder_reads_has_its_own_prefixes():
    reference = build("llama")
    model, _ = enabled(reference)
    for each in model, reference:
        layer = each.model.layers[0]
        layer.forward = lambda x, gain=1, plain=layer.forward, **rest: plain(x * gain, **rest)
    for gain in (1, 3, 1):
        actual, expected = (m(prompt(9), gain=gain, logits_to_keep=1) for m in (model, reference))
        assert_close(actual.logits, expected.logits)


def test_guidance_which_calls_the_model_from_inside_generate():
    model, _ = enabled(stock("llama"))
    options = {"guidance_scale": 2.0, "negative_prompt_ids": prompt(5, seed=1)}
    assert_generates_like(model, stock("llama"), prompt(9), **options)


def test_a_wrapper_that_hides_logits_to_keep_gets_a_warning_until_the_next_enable():
    model, _ = enabled(stock("llama"))
    inner = model.forward
    model.forward = lambda attention_mask=None, **rest: inner(attention_mask=attention_mask, **rest)
    with warning_once("hides `logits_to_keep`"):
        assert [computed(model, prompt(9)) for _ in range(2)] == [9, 9]
    enable(model)
    assert [computed(model, prompt(9)) for _ in range(2)] == [9, 1]


@pytest.mark.parametrize("watcher", ["hook", "forward", "decoder hook"])
def test_activations_that_a_caller_collects_while_decoding_can_be_trained_on(watcher):
    model, _ = enabled(build("llama"))
    seen, norm = [], model.model.norm
    if watcher == "hook":
        norm.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    elif watcher == "forward":
        norm.forward = lambda x, plain=norm.forward: seen.append(x) or plain(x)
    else:
        model.model.register_forward_hook(lambda _m, _x, out: seen.append(out.last_hidden_state))
    generate(model, prompt(9), max_new_tokens=3)
    probe = torch.nn.Linear(seen[-1].shape[-1], 1)
    probe(seen[-1]).sum().backward()
    assert_close(probe.weight.grad[0], seen[-1][0, 0])


def test_a_class_that_is_patched_after_enable(monkeypatch):
    reference = build("llama")
    model, _ = enabled(reference)
    plain = type(model).forward

    @functools.wraps(plain)
    def negated(self, *arguments, **options):
        output = plain(self, *arguments, **options)
        output.logits = -output.logits
        return output

    monkeypatch.setattr(type(model), "forward", negated)
    assert_generates_like(model, reference, prompt(9))


def test_a_cache_that_was_reset_can_be_used_with_gradients():
    model, _ = enabled(stock("llama"))
    cache = generate(model, prompt(9)).cache
    cache.reset()
    assert model(prompt(9), cache=cache).logits.requires_grad
    assert cache.layers[0].keys.shape[2] == 9


@torch.no_grad()
def test_forward_mode_derivatives_run_as_stock():
    model, _ = enabled(stock("llama"))
    embeds = model.get_input_embeddings()(prompt(5))
    actual, expected = (
        torch.func.jvp(lambda x, m=m: m(inputs_embeds=x).logits, (embeds,), (embeds.flip(1),))
        for m in (model, stock("llama"))
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
@torch.no_grad()
def test_padding_between_tokens_is_skipped_with_a_warning_where_stock_would_count_it(kind):
    model, _ = enabled(stock(kind))
    ids, mask = prompt(30), (torch.arange(30) // 4 != 5)[None]
    with warning_once("padding between"):
        actual = model(ids, attention_mask=mask, position_ids=mask.cumsum(dim=1) - 1).logits
    assert_close(actual[mask], stock(kind)(ids[mask][None]).logits[0])
