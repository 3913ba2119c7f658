"""The demo's program and the endless example, on a tiny model that has one token for each byte."""

import codecs
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny_models import build
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).parents[3]
TEXT = "Le café coûte 3 €.\nIt\u2019s “fine”."
WINDOWS_TEXT = TEXT.replace("\n", "\r\n")


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "lib" / "demo")
    return importlib.import_module("demo")


def save_model(folder, kind, chat_template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template)
    tokenizer.save_pretrained(folder)
    build(kind, vocab_size=256, max_position_embeddings=256).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r").encode(),
        WINDOWS_TEXT.encode() + b"\r\n\x1a",
        WINDOWS_TEXT.encode("utf-8-sig"),
        b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    ],
)
def test_utf8_is_read_however_it_was_saved(demo, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert demo.read_document(tmp_path / "text", demo.parse_arguments([]).encoding) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Latarnia stoi na północnym brzegu.\nŹródło słodkiej wody leży tuż obok.", "cp1250"),
        ("Deniz feneri adanın kuzeyindeki kayalıkta.\nİçme suyu yağmurdan gelir.", "cp1254"),  # noqa: RUF001
        ("Maják stojí na severním břehu.", "iso-8859-2"),
        ("The ferry costs £5 for each of the passengers.", "cp1252"),
        ("Маяк стоит далеко", "cp1251"),
        ("Маяк", "utf-16-le"),
        *(("灯台は北の崖にあります", name) for name in ("shift_jis", "iso-2022-jp", "utf-16-le")),
        *((TEXT, name) for name in ("cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(demo, tmp_path, capsys, text, encoding):
    path = tmp_path / "text"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert demo.main([str(path)]) == 1
    assert "--encoding" in capsys.readouterr().err
    assert demo.read_document(path, encoding) == text


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (" \r\n".encode("utf-8-sig"), [], "is empty"),
        (b"%PDF-1.7", [], "is a PDF"),
        (b"PK\x03\x04", [], "Word"),
        (b"a\0\0b\0\0", [], "binary"),
        (b"one\ntwo\x01\x02", [], "binary data ('\\x01' in line 2)"),
        (TEXT.encode("utf-16"), [], "is UTF-16; add --encoding utf-16"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), [], "add --encoding utf-16"),
        (TEXT.encode("utf-32"), [], "is UTF-32; add --encoding utf-32"),
        ("café\nthé, café".encode()[:-1], [], "line 2 of"),
        ("café\nthé, ".encode() + b"caf\xe9 au lait", [], "line 2 of"),
        (TEXT.encode("utf-16")[:-1], ["--encoding", "utf-16"], "Unless the file is damaged"),
        (b"text", ["--encoding", "runes"], "runes"),
        (b"text", ["--model", "{folder}"], "cannot load the model"),
    ],
)
def test_a_problem_is_named(demo, tmp_path, capsys, data, options, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    assert demo.main([str(tmp_path / "text"), *(o.format(folder=tmp_path) for o in options)]) == 1
    assert message in capsys.readouterr().err


def test_a_question_that_the_terminal_could_not_decode_is_named(demo, capsys):
    with pytest.raises(SystemExit):
        demo.main(["-q", b"caf\xe9?".decode("utf-8", "surrogateescape")])
    assert "terminal's encoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "template"), [("gpt2", None), ("llama", "{{messages[0].content}}")]
)
def test_a_text_longer_than_the_context_is_cut_reused_and_compared(
    demo, tmp_path, capsys, kind, template
):
    model = save_model(tmp_path, kind, template)
    options = ["--model", model, "--max-new-tokens", "5", "--compare"]
    assert demo.main([*options, "-q", "Why?", "-q", "How?"]) == 0
    output = capsys.readouterr().out
    kept = int(re.search(r"longer than the model's context of 256.*first (\d+) of", output)[1])
    first, second = map(int, re.findall(r"(\d+) reused, 5 generated", output))
    assert first == 0
    assert second > kept > 100
    assert "The answers agree: all 10 tokens are the same." in output
    assert "times as fast as one plain generate() of stock Transformers" in output
    assert demo.main([*options, "-q", "Why? " * 60]) == 1
    assert "no room for the text" in capsys.readouterr().err


def test_a_second_run_starts_from_the_store(demo, tmp_path, capsys):
    options = ["--model", save_model(tmp_path, "llama"), "--max-new-tokens", "5", "--compare"]
    reused = []
    for question in ("Why?", "How?"):
        assert demo.main([*options, "--store", str(tmp_path / "kv"), "-q", question]) == 0
        output = capsys.readouterr().out
        assert "The answers agree" in output
        reused.append(int(re.search(r"(\d+) reused, 5 generated", output)[1]))
    assert reused[0] == 0
    assert reused[1] >= 128


def test_the_endless_example_runs_past_the_context_in_constant_memory(
    tmp_path, capsys, monkeypatch
):
    model = save_model(tmp_path, "llama")
    monkeypatch.setattr(sys, "argv", ["example", "--model", model, "--rounds", "3"])
    runpy.run_path(str(ROOT / "examples" / "endless_generation.py"), run_name="__main__")
    reports = re.findall(r"\[(\d+) tokens so far, ([\d,]+) KiB", capsys.readouterr().out)
    assert int(reports[-1][0]) > 256
    assert reports[-1][1] == reports[-2][1] != "0"
