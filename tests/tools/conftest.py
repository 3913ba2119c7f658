"""These tests run other people's packages, on a tiny model that they load from a folder."""

import pytest
from tiny_models import VOCABULARY, build, word_tokenizer

WORDS = ["abcdef", *(f"w{i}" for i in range(1, VOCABULARY))]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = word_tokenizer(WORDS)
    tokenizer.eos_token = WORDS[-1]
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    build("llama").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def words():
    """Makes a text of `count` words."""
    return lambda count, seed: " ".join(
        WORDS[1 + (seed + i * i * 7 + i) % 89] for i in range(count)
    )
