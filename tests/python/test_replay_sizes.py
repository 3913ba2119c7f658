"""What replay takes a token and a block to be, and how it says so."""

import json

import pytest

import pagedkv
from command import run, run_json

PLAIN = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
PLAIN |= {"torch_dtype": "bfloat16"}
LLAMA = PLAIN | {"model_type": "llama", "num_key_value_heads": 8}


@pytest.fixture
def arguments(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "trace").write_text('{"input_length": 1024, "hash_ids": [1, 2]}')
        return ["replay", tmp_path / "trace", "--memory", "1TiB", "--model", tmp_path]

    return write


def nemotron_super():
    blocks = [{"n_heads_in_group": 8, "no_op": False, "replace_with_linear": False}] * 49
    blocks += [{"n_heads_in_group": None, "no_op": True}] * 30 + [{"replace_with_linear": True}]
    return {
        "model_type": "nemotron-nas",
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": None,
        "hidden_size": 8192,
        "block_configs": [{"attention": block, "ffn": {"ffn_mult": 2.6}} for block in blocks],
    }


GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 30, "num_attention_heads": 16}
GEMMA4 |= {"num_key_value_heads": 8, "head_dim": 256, "attention_k_eq_v": True}
GLOBAL = {"global_head_dim": 512, "num_global_key_value_heads": 2}
PER_LAYER = {f"{i:02}": {"head_dim": 512, "num_key_value_heads": 2} for i in range(5, 30, 6)}
MLA = {"num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (nemotron_super(), 200_704),
        ({"model_type": "gemma4", "text_config": GEMMA4 | GLOBAL}, 225_280),
        (GEMMA4 | {"per_layer_config": PER_LAYER}, 225_280),
        (GEMMA4 | {"per_layer_config": PER_LAYER, "model_type": "novel"}, 225_280),
        (MLA | {"model_type": "deepseek_v32", "num_hidden_layers": 61}, 61 * (576 + 128) * 2),
        (MLA | {"model_type": "longcat_flash", "num_layers": 28}, 56 * 576 * 2),
        ({"thinker_config": {"text_config": LLAMA}}, 32 * 8 * 256 * 2),
        (LLAMA | {"num_hidden_layers": 32.0}, 32 * 8 * 256 * 2),
        (PLAIN | {"n_head_kv": 8}, 32 * 8 * 256 * 2),
        (PLAIN | {"attn_config": {"kv_n_heads": 4}}, 32 * 4 * 256 * 2),
        (PLAIN | {"multi_query_attention": True, "multi_query_group_num": 2}, 32 * 2 * 256 * 2),
        (PLAIN | {"multi_query_attention": False, "multi_query_group_num": 1}, 32 * 32 * 256 * 2),
        (LLAMA | {"use_cla": False, "kv_lora_rank": None, "kv_channels": 128}, 32 * 8 * 256 * 2),
    ],
)
def test_the_bytes_of_a_token(arguments, config, expected):
    (row,) = run_json(*arguments(config))
    assert row["capacity_blocks"] == 2**40 // (512 * expected)
    assert row["bytes_per_token"] == expected


@pytest.mark.parametrize("format", ["float32", "float8_e5m2", "int8", "int4"])
def test_a_format_takes_what_it_takes_in_a_cache(arguments, format):
    layers = [pagedkv.Layer(query_heads=32, kv_heads=8, head_dim=128, format=format)] * 32
    cache = pagedkv.Cache(layers, memory="1TiB", page_size=512, device="external")
    assert run_json(*arguments(LLAMA), "--format", format)[0]["capacity_blocks"] == cache.page_count


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GEMMA4 | GLOBAL | {"model_type": "novel"}, "global_head_dim"),
        (PLAIN | MLA | {"index_head_dim": 128}, "index_head_dim"),
        (PLAIN | MLA | {"zero_expert_num": 256}, "zero_expert_num"),
        (PLAIN | {"use_cla": True}, "use_cla"),
        (PLAIN | {"hybrid_override_pattern": "M*"}, "recurrent"),
        (PLAIN | {"layer_types": ["novel_attention"] * 32}, "novel_attention"),
        (PLAIN | {"swa_num_key_value_heads": 4}, "swa_num_key_value_heads=4"),
        (PLAIN | {"num_key_value_heads": [8, 4] * 16}, "num_key_value_heads"),
        (PLAIN | {"block_configs": [{"attention": {}}] * 32}, "block_configs[0]"),
        (PLAIN | {"block_configs": []}, "32 layers"),
        (LLAMA | {"per_layer_config": {"32": {}}}, '"32"'),
        (LLAMA | {"per_layer_config": {"3": {"skip": ["attention"]}}}, "layer 3"),
        (LLAMA | {"kv_lora_rank": 512}, "kv_lora_rank"),
        (LLAMA | {"model_type": "gpt_neox"}, "num_key_value_heads=8"),
        (
            {"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}},
            "attn_config",
        ),
        ({"model_type": "mpt", "attn_config": {"kv_n_heads": 2}}, "attn_config"),
    ],
)
def test_a_field_that_cannot_be_sized_is_refused_with_a_way_round(arguments, config, cause):
    error = run_json(*arguments(config), status=2)["error"]
    assert cause in error
    assert "--bytes-per-token" in error
    (row,) = run_json(*arguments(config), "--bytes-per-token", "128KiB")
    assert row["capacity_blocks"] == 2**40 // (512 * 2**17)


def test_the_output_says_how_the_bytes_came_about(arguments):
    basis = "32 layers x 8 KV heads x (128 + 128), in bfloat16"
    done = run(*arguments(LLAMA))
    header, row = done.stdout.splitlines()
    assert (header.endswith("bytes per token"), row.split()[-1]) == (True, "131072")
    assert done.stderr == f"bytes per token: 131072 ({basis})\n"

    done = run(*arguments(LLAMA), "--json")
    assert (json.loads(done.stdout)[0]["bytes_per_token_basis"], done.stderr) == (basis, "")
    (row,) = run_json(*arguments(PLAIN | {"model_type": "mistral"}))
    assert row["bytes_per_token_basis"].endswith("defaults gave num_key_value_heads")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (PLAIN, "no model_type"),
        (PLAIN | {"model_type": "novel"}, '"novel"'),
        (PLAIN | {"model_type": "llama", "torch_dtype": None}, "float16 is assumed"),
    ],
)
def test_an_assumption_gets_a_warning(arguments, config, named):
    done = run(*arguments(config), "--json")
    (row,) = json.loads(done.stdout)
    (warning,) = row["model_warnings"]
    assert (row["bytes_per_token"], named in warning) == (32 * 4096 * 2 * 2, True)
    assert done.stderr == f"warning: {warning}\n"


def write_trace(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


@pytest.mark.parametrize(("block", "pages"), [(16, []), (100, []), (1024, ["--page-size", "64"])])
def test_blocks_of_another_size(tmp_path, block, pages):
    requests = [
        {"input_length": 3 * block - 1, "hash_ids": [1, 2, 3]},
        {"input_length": 4 * block, "hash_ids": [1, 2, 4, 5]},
    ]
    trace = write_trace(tmp_path / "trace", requests)
    options = ["replay", trace, "--memory", str(block * 1000), "--bytes-per-token", "10"]
    done = run(*options, "--block-size", str(block), *pages, "--json")
    (row,) = json.loads(done.stdout)
    assert (row["capacity_blocks"], row["hit_blocks"], row["total_blocks"]) == (100, 2, 7)
    assert (row["unused_slots"], done.stderr) == (1, "")


def test_a_line_of_another_block_size_names_the_option(tmp_path):
    trace = write_trace(tmp_path / "trace", [{"input_length": 70, "hash_ids": [1, 2, 3, 4, 5]}])
    error = run_json("replay", trace, "--capacity-blocks", "9", status=1)["error"]
    assert "--block-size (16 fits" in error


@pytest.mark.parametrize(
    ("requests", "assumed"),
    [
        ([{"hash_ids": [1, 2]}], True),
        ([{"input_length": 10, "hash_ids": [1]}], True),
        ([{"input_length": 400, "hash_ids": [1]}], True),
        ([{"input_length": 600, "hash_ids": [1, 2]}], False),
    ],
)
def test_a_block_size_that_the_trace_leaves_open_is_stated(tmp_path, requests, assumed):
    options = ["replay", write_trace(tmp_path / "trace", requests), "--capacity-blocks", "9"]
    done = run(*options)
    assert ("512 tokens are assumed" in done.stderr) == ("assumed block" in done.stdout) == assumed
    assert run_json(*options)[0].get("assumed_block_size") == (512 if assumed else None)
    assert run(*options, "--block-size", "512").stderr == ""


def test_a_trace_of_tokens_is_counted_in_blocks_of_the_size_given(tmp_path):
    trace = write_trace(tmp_path / "trace", [{"tokens": list(range(40))}] * 2)
    options = ["replay", trace, "--capacity-blocks", "9"]
    assert "512 tokens are assumed" in run(*options).stderr
    (row,) = run_json(*options, "--block-size", "16")
    assert (row["hit_blocks"], row["total_blocks"], row["unused_slots"]) == (3, 6, 8)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--capacity-blocks 9 --block-size 0", "--block-size"),
        ("--capacity-blocks 9 --block-size 16 --page-size 32", "must divide --block-size"),
        ("--capacity-blocks 9 --bytes-per-token 8", "requires --memory"),
        ("--memory 1GiB", "--bytes-per-token"),
        ("--memory 1GiB --bytes-per-token 0", '--bytes-per-token is "0"'),
        ("--memory 1GiB --bytes-per-token 2TiB", '--bytes-per-token is "2TiB"'),
        ("--memory 1GiB --bytes-per-token 1GiB", "too little"),
    ],
)
def test_a_bad_size_is_named(options, named):
    assert named in run_json("replay", "unread", *options.split(), status=2)["error"]
