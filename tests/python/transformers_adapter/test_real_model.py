"""Trained models. They are downloaded once. Outside CI, a test is skipped if that fails."""

import copy
import functools
import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tiny_models import warning_once
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
)

import pagedkv
from bench.suites.model import media
from pagedkv.transformers import enable

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at nine and the crossing takes seventy minutes. The lighthouse is 42 metres "
    "tall and painted with three red bands. Drinking water comes from rain, which is stored in a "
    "stone cistern under the village square."
)


def load(name, dtype, auto=AutoModelForCausalLM):
    try:
        model = auto.from_pretrained(name, dtype=dtype)
        return model, AutoProcessor.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} is not available: {error}")


def test_greedy_tokens_equal_stock_transformers_with_float32_storage():
    model, tokenizer = load(NAME, torch.float32)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{TEXT}\n\n{question}"}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        for question in ("How tall is the lighthouse?", "Where is the water stored?")
    ]

    def answers():
        return [model.generate(**p, max_new_tokens=16, do_sample=False).tolist() for p in prompts]

    expected = answers()
    handle = enable(model, format="float32")
    assert answers() == expected
    assert handle.cache.stats().hit_tokens > len(tokenizer(TEXT).input_ids)


@torch.no_grad()
def test_int8_suits_pythia_and_its_constants_do_not_depend_on_threads(tmp_path, request):
    model, tokenizer = load("EleutherAI/pythia-160m", torch.float32)
    ids = tokenizer(TEXT * 2, return_tensors="pt").input_ids
    exact = model(ids).logits.log_softmax(-1)
    assert enable(model, format="int8", calibrate=False).check(ids).kl > 0.1

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    hits = []
    for threads in (3, 2):
        torch.set_num_threads(threads)
        with enable(model, format="int8", stores=[pagedkv.DirectoryStore(tmp_path)]) as handle:
            model(ids, logits_to_keep=1)
            hits.append(handle.cache.stats().hit_tokens >= 64)
            rounded = model(ids).logits.log_softmax(-1)
        assert (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.02
    assert hits == [False, True]


def test_whisper_gives_stocks_transcripts():
    if shutil.which("espeak-ng") is None and not os.environ.get("CI"):
        pytest.skip("espeak-ng is not installed")
    reference, processor = load("openai/whisper-tiny", torch.float32, AutoModelForSpeechSeq2Seq)
    model, speech = copy.deepcopy(reference), media.speech()
    enable(model)
    settings = {"sampling_rate": 16000, "return_tensors": "pt", "return_attention_mask": True}
    short = processor(speech, **settings)
    for beams in (1, 5):
        tokens = model.generate(**short, num_beams=beams)
        assert tokens.tolist() == reference.generate(**short, num_beams=beams).tolist()
        assert "in the morning" in processor.decode(tokens[0])

    sounds = [np.tile(speech, 3), speech[20000:]]
    long = processor(sounds, **settings, truncation=False, padding="longest")
    assert long.input_features.shape[-1] > short.input_features.shape[-1]
    options = {"return_timestamps": True, "condition_on_prev_tokens": True, "language": "en"}
    assert (
        model.generate(**long, **options).tolist() == reference.generate(**long, **options).tolist()
    )

    options = {"return_token_timestamps": True, "language": "en", "max_new_tokens": 8}
    with warning_once("output_attentions"):
        times = model.generate(**short, **options)["token_timestamps"]
    assert times.tolist() == reference.generate(**short, **options)["token_timestamps"].tolist()


def test_a_second_question_to_smolvlm_skips_the_tower_and_the_images_tokens():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, processor = load(name, torch.float32, AutoModelForImageTextToText)

    def ask(question):
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(
            text=text, images=[media.picture()], do_image_splitting=False, return_tensors="pt"
        )
        return processor.decode(model.generate(**inputs, max_new_tokens=8)[0])

    second = "What colour is the circle?"
    expected, tower = ask(second), model.model.vision_model
    handle = enable(model)
    with patch.object(tower, "forward", wraps=tower.forward) as runs:
        ask("How many shapes are there?")
        assert ask(second) == expected
    assert runs.call_count == 1 and handle.cache.stats().hit_tokens > 64
