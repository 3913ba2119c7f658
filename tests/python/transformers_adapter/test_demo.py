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
        WINDOWS_TEXT.encode("cp1252") + b"\r\n\x1a",
        b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        *(
            WINDOWS_TEXT.encode(encoding)
            for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
    ],
)
def test_text_is_read_however_it_was_saved(demo, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert demo.read_document(tmp_path / "text").text == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Latarnia stoi na północnym brzegu wyspy. Źródło słodkiej wody leży tuż obok.", "1250"),
        ("Deniz feneri adanın kuzeyindeki kayalıkta duruyor. İçme suyu yağmurdan gelir.", "1254"),  # noqa: RUF001
        ("Die Fähre fährt um neun, die Überfahrt dauert größtenteils siebzig Minuten.", "1252"),
        ("The ferry costs £5 for each of the passengers.", "1252"),
        ("Маяк", "1251"),
        ("Маяк стоит далеко", "1251"),
    ],
)
def test_a_windows_code_page_is_detected_and_called_a_guess(demo, tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(f"cp{encoding}"))
    document = demo.read_document(tmp_path / "text")
    assert (document.text, document.guessed_encoding) == (text, f"windows-{encoding}")


def test_another_script_is_read_once_its_encoding_is_named(demo, tmp_path):
    (tmp_path / "text").write_bytes("灯台は北の崖にあります".encode("shift_jis"))
    assert demo.read_document(tmp_path / "text", "shift_jis").text == "灯台は北の崖にあります"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (" \r\n".encode("utf-16"), [], "is empty"),
        (b"%PDF-1.7", [], "is a PDF"),
        (b"PK\x03\x04", [], "Word"),
        (b"a\0\0b\0\0", [], "binary"),
        (b"one\ntwo\x01\x02", [], "binary data ('\\x01' in line 2)"),
        ("Маяк".encode("utf-16-le"), [], "--encoding"),
        ("灯台は北の崖にあります".encode("utf-16-le"), [], "--encoding"),
        ("café\nthé, café".encode()[:-1], [], "cut short in line 2"),
        ("café\nthé, ".encode() + b"caf\xe9 au lait", [], "damaged or cut short in line 2"),
        (TEXT.encode("utf-16")[:-1], [], "--encoding"),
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
    assert "The tokens agree: all 10 are the same." in output
    assert demo.main([*options, "-q", "Why? " * 60]) == 1
    assert "no room for the text" in capsys.readouterr().err


def test_a_second_run_starts_from_the_store(demo, tmp_path, capsys):
    options = ["--model", save_model(tmp_path, "llama"), "--max-new-tokens", "5", "--compare"]
    reused = []
    for question in ("Why?", "How?"):
        assert demo.main([*options, "--store", str(tmp_path / "kv"), "-q", question]) == 0
        output = capsys.readouterr().out
        assert "The tokens agree" in output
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
