import contextlib
import gzip
import json
import os
import pty
import random
import subprocess
from xml.etree import ElementTree

import pytest

from command import PROGRAM, run, run_json
from pagedkv import InvalidArgument
from pagedkv._sizes import parse_size

LLAMA = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}


def conversations(count=150):
    """Each request goes on from the whole blocks of an earlier one, or repeats it."""
    rng, requests, blocks = random.Random(0), [{"input_length": 513, "hash_ids": [0, 1]}], 2
    while len(requests) < count:
        earlier = rng.choice(requests)
        if rng.random() < 0.1:
            requests.append(earlier)
            continue
        kept = rng.randint(0, earlier["input_length"] // 512)
        more = rng.randint(1, 1500)
        fresh = list(range(blocks, blocks := blocks + -(-more // 512)))
        ids = earlier["hash_ids"][:kept] + fresh
        requests.append({"input_length": kept * 512 + more, "hash_ids": ids})
    return requests


def block_lengths(requests):
    return {
        block: min(512, request["input_length"] - 512 * i)
        for request in requests
        for i, block in enumerate(request["hash_ids"])
    }


def lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


@pytest.fixture
def save(tmp_path):
    def write(content, name="trace.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def replay(path, sizes="20,unbounded", *options, status=0):
    return run_json("replay", "--capacity-blocks", sizes, path, *options, status=status)


@pytest.mark.parametrize("page_size", [512, 32])
def test_without_a_bound_every_repeated_block_hits(save, page_size):
    requests = conversations()
    total, distinct = sum(len(r["hash_ids"]) for r in requests), block_lengths(requests)
    unused = sum(-length % page_size for length in distinct.values())
    rows = replay(save(lines(requests)), f"unbounded,{2**62}", "--page-size", str(page_size))
    assert [row.pop("capacity_blocks") for row in rows] == [None, 2**62]
    expected = {
        "hit_blocks": total - len(distinct),
        "total_blocks": total,
        "hit_rate": round(1 - len(distinct) / total, 4),
        "evicted_pages": 0,
        "unused_slots": unused,
        "unused_share": round(unused / (unused + sum(distinct.values())), 4),
    }
    assert rows == [expected, expected]


def test_a_full_cache_evicts_a_page_for_each_miss(save):
    for row in replay(save(lines(conversations())), "20,60"):
        misses = row["total_blocks"] - row["hit_blocks"]
        assert row["evicted_pages"] == misses - row["capacity_blocks"] > 0


@pytest.mark.parametrize("line", [{"hash_ids": [1, 2, 3, 4]}, {"tokens": [5] * 2000}])
def test_a_request_larger_than_the_cache_keeps_its_head(save, line):
    rows = replay(save(lines([line] * 3)), "1,3,4")
    assert [(row["hit_blocks"], row["total_blocks"]) for row in rows] == [(2, 12), (6, 12), (8, 12)]


def test_token_hits_are_rounded_up_to_blocks(save):
    prompts = [range(1100), [*range(513), -1], [2**64 - 2], [], range(1100)]
    (row,) = replay(save(lines({"tokens": list(prompt)} for prompt in prompts)), "100")
    assert (row["hit_blocks"], row["total_blocks"]) == (2 + 3, 3 + 2 + 1 + 3)
    assert row["unused_slots"] == (1536 - 1100) + (1024 - 514) + 511


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("\ufeff" + text).encode("utf-16-le"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("{", "\ufeff{"),
        lambda text: text.replace("{", "\ufeff{").encode("utf-16-be"),
        lambda text: text.replace("{", '{"cut": "\ud83d", ').encode("utf-16", "surrogatepass"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \t\n"),
        lambda text: text.replace("{", '{"note": {"by": "Zoë"}, "tokens": 3, ').encode("cp1252"),
        lambda text: text.replace(', "hash', '.0, "hash'),
        lambda text: text.rstrip(),
    ],
)
def test_files_as_people_save_them(save, change):
    text = lines(conversations(30))
    assert replay(save(change(text), "changed.jsonl")) == replay(save(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_outside_ascii_is_kept(save, encoding):
    word = "Zoë, 東京 🙂"
    trace = save(json.dumps({"tokens": [word]}, ensure_ascii=False).encode(encoding))
    assert json.dumps(word) in replay(trace, status=1)["error"]


def test_a_message_quotes_no_half_character(save):
    done = run("replay", save("{“tokens”: [1]}"), "--capacity-blocks", "9", status=1)
    assert "not valid JSON: column 2" in done.stderr


@pytest.mark.parametrize("size", [4095, 4096, 4097])
def test_a_file_may_end_anywhere_in_the_buffer(save, size):
    line = '{"tokens": [1]}'
    assert replay(save(line.rjust(size))) == replay(save(line))
    assert "zero byte" in replay(save((line + "\0").rjust(size)), status=1)["error"]


def test_a_compressed_trace_is_pointed_out(save):
    trace = save(gzip.compress(lines(conversations(3)).encode()))
    assert "zcat" in replay(trace, status=1)["error"]


@pytest.mark.parametrize("name", [["-"], []])
def test_standard_input(save, name):
    text = lines(conversations(30))
    command = [PROGRAM, "replay", *name, "--capacity-blocks", "20,unbounded", "--json"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert (json.loads(done.stdout), done.stderr) == (replay(save(text)), "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [1, 2', "not valid JSON: column 19"),
        ('{"hash_ids": [1e999]}', "overflow"),
        ("[1, 2]", "an array, not a JSON object"),
        ('{"ids": [1]}', "neither hash_ids nor tokens"),
        ('{"tokens": [1]}', "earlier lines have hash_ids"),
        ('{"hash_ids": null}', "hash_ids is null"),
        ('{"hash_ids": [1, "a"]}', 'hash_ids[1] is "a"'),
        ('{"hash_ids": [1.5]}', "hash_ids[0] is 1.5"),
        ('{"hash_ids": [18446744073709551616]}', "at most 64 bits"),
        ('{"hash_ids": [1], "input_length": 513}', "input_length is 513"),
        ('{"hash_ids": [1, 2], "input_length": 512}', "input_length is 512"),
        ('{"hash_ids": [1]}\0', "zero byte"),
        pytest.param('{"hash_ids": ' + "[" * 10**5 + "]" * 10**5 + "}", "an array", id="deep"),
        pytest.param(" " * (2**24 + 1), "16 MiB", id="long"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(save, line, cause):
    error = replay(save('{"hash_ids": [1]}\r\n\r\n' + line), status=1)["error"]
    assert "line 3: " in error
    assert cause in error


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ([], "--capacity-blocks"),
        *((["--capacity-blocks", size], size) for size in ("0", "-4", "1.5", "10,000", "9" * 30)),
        (["--memory", "8GiB"], "--model"),
        (["--capacity-blocks", "4", "--page-size", "48"], "48"),
    ],
)
def test_a_bad_option_is_named(save, options, named):
    assert named.split(",")[-1] in run_json("replay", save(""), *options, status=2)["error"]


@pytest.mark.parametrize("content", ["\n", "", "".encode("utf-8-sig"), "".encode("utf-16")])
def test_an_empty_trace_is_pointed_out(save, content):
    assert "no requests" in run("replay", save(content), "--capacity-blocks", "9").stderr


def test_a_trace_that_cannot_be_read(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        assert str(path) in replay(path, status=3)["error"]


@pytest.mark.parametrize(
    ("config", "options", "token_bytes"),
    [
        (LLAMA, [], 32 * 8 * 128 * 2 * 2),
        (LLAMA, ["--format", "float8_e4m3"], 32 * 8 * 128 * 2),
        ({"text_config": LLAMA | {"head_dim": 256, "sliding_window": 8}}, [], 32 * 8 * 256 * 2 * 2),
        (LLAMA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, [], 32 * 576 * 2),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768, "dtype": "float32"}, [], 12 * 768 * 2 * 4),
    ],
)
def test_sizes_from_a_model(save, config, options, token_bytes):
    model = save(json.dumps(config, indent=2).encode("utf-8-sig"), "config.json")
    rows = run_json("replay", save(""), "--memory", "8GiB,1.5 TB", "--model", model, *options)
    expected = [size // (512 * token_bytes) for size in (8 << 30, 15 * 10**11)]
    assert [row["capacity_blocks"] for row in rows] == expected


def test_python_and_the_command_read_sizes_alike(save):
    sizes = {
        "8GiB": 8 << 30,
        " 1.5 gib ": 3 << 29,
        "8 G i B": 8 << 30,
        "0.1TiB": 2**40 // 10,
        "16.06MB": 16_060_000,  # In floating point it comes to one byte less.
        "0012345678.9b": 12_345_678,
        "9000kB": 9_000_000,
        ".5GB": 500_000_000,
        "5.GB": 5 * 10**9,
        "1e9": 10**9,
        "2.5E+3MiB": 2500 << 20,
        "125e-4TB": 125 * 10**8,
    }
    model = save(json.dumps(LLAMA | {"num_hidden_layers": 1}), "config.json")
    rows = run_json("replay", save(""), "--memory", ",".join(sizes), "--model", model)
    assert [row["memory_bytes"] for row in rows] == list(sizes.values())
    assert [parse_size(text, "size") for text in sizes] == list(sizes.values())


@pytest.mark.parametrize(
    "text", ["GiB", ".", "4G", "4PB", "-1GB", "1.2.3GB", "1e", "1e99999", "inf", "8388608TiB"]
)
def test_python_and_the_command_refuse_sizes_alike(save, text):
    model = save(json.dumps(LLAMA), "config.json")
    error = run_json("replay", save(""), f"--memory={text}", "--model", model, status=2)["error"]
    assert f'--memory has "{text}"' in error
    with pytest.raises(InvalidArgument, match="powers of 1024"):
        parse_size(text, "size")


def test_nan_and_infinity_are_replaced_only_outside_strings(save):
    config = LLAMA | {"a": '\\"', "b": "\\", "eps": -float("inf"), "torch_dtype": "NaN Infinity é"}
    model = save(json.dumps(config, ensure_ascii=False), "config.json")
    error = run_json("replay", save(""), "--memory", "8GiB", "--model", model, status=2)["error"]
    assert error.startswith('the format is "NaN Infinity é"; give --format one of float32, float16')


@pytest.mark.parametrize(
    ("config", "memory", "cause"),
    [
        (LLAMA, "8 furlongs", "8 furlongs"),
        (LLAMA, "1MiB", "too little"),
        (LLAMA | {"num_attention_heads": 0}, "8GiB", "num_attention_heads"),
        (LLAMA | {"num_hidden_layers": None}, "8GiB", "no num_hidden_layers"),
        (LLAMA | {"layer_types": ["linear_attention"]}, "8GiB", "recurrent"),
        ([], "8GiB", "not a JSON object"),
    ],
)
def test_a_model_that_gives_no_size(save, config, memory, cause):
    folder = save(json.dumps(config), "config.json").parent
    arguments = ["replay", save(""), "--memory", memory, "--model", folder]
    assert cause in run_json(*arguments, status=2)["error"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\r\n", "is empty"),
        ('{\r\n\r\n  "n_layer": 2,\r\n}', "line 4, column 1"),
        ('{"n_layer": 1\n2}', "line 2"),
        ('{"eps": NaN, "limit": Infinity, "n_layer": NaN}', "num_hidden_layers that is not"),
    ],
)
def test_a_broken_model_file_is_named_with_its_cause(save, text, cause):
    model = save(text.encode(), "config.json")
    arguments = ["replay", save(""), "--memory", "8GiB", "--model", model]
    assert cause in run_json(*arguments, status=2)["error"]


def test_the_table_has_a_row_for_each_size(save):
    trace = save(lines([{"hash_ids": [1, 2]}] * 2))
    header, *rows = run("replay", trace, "--capacity-blocks", "1,2").stdout.splitlines()
    assert all(column in header for column in ("hit rate", "evicted pages", "unused slots"))
    assert [row.split()[:4] for row in rows] == [["1", "1", "4", "0.25"], ["2", "2", "4", "0.5"]]


def test_the_plot_rises_with_the_hit_rate(save, tmp_path):
    trace, plot = save(lines(conversations())), tmp_path / "curve.svg"
    rows = replay(trace, "100,4,20,unbounded", "--plot", plot)
    svg = ElementTree.parse(plot)
    points = [(float(c.get("cx")), float(c.get("cy"))) for c in svg.iterfind("{*}circle")]
    (x0, y0), (x1, y1), (x2, y2) = points
    assert x1 - x0 == pytest.approx(x2 - x1, abs=0.01)
    high, low, middle, _ = (row["hit_rate"] for row in rows)
    assert y0 > y1 > y2
    assert (y0 - y1) / (y0 - y2) == pytest.approx((middle - low) / (high - low), abs=0.01)


def test_a_bad_plot_path_loses_nothing(save, tmp_path):
    text = lines(conversations(30))
    trace = save(text)
    assert replay(trace, "9", "--plot", tmp_path / "no/curve.svg", status=1) == replay(trace, "9")
    assert "input" in replay(trace, "9", "--plot", trace, status=2)["error"]
    assert trace.read_text() == text


def test_progress_shows_on_a_terminal(save):
    screen, terminal = pty.openpty()
    command = [PROGRAM, "replay", save(lines(conversations(30))), "--capacity-blocks", "9"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # A terminal gives its output in parts, and then an error.
        while part := os.read(screen, 4096):
            shown += part
    os.close(screen)
    assert b"replaying request 1 (" in shown
