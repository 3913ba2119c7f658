"""`replay --model` against the caches that Transformers' models fill, for every causal type."""

import contextlib
import copy
import dataclasses
import gc
import json
import subprocess

import pytest

from command import PROGRAM

transformers = pytest.importorskip("transformers")

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from hollow_models import cached_elements, hollow_model  # noqa: E402

REFUSED = {
    "recurrent": """bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid inkling2_loop_text
        inkling2_text inkling_text jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba mamba2
        minimax nemotron_h olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next
        qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rwkv
        xlstm zamba zamba2 zaya""",
    "pools or shares": "deepseek_v4 kolibri1_1",
    "no cache": """blt gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody openai-gpt
        reformer xlm xlnet""",
}
CAUSE = {kind: cause for cause, kinds in REFUSED.items() for kind in kinds.split()}
# The text models of well-known multimodal types that have no causal class of their own.
INNER = [
    "ernie4_5_vl_moe_text",
    "glm4v_moe_text",
    "glm4v_text",
    "mistral4",
    "qwen2_5_omni_text",
    "qwen2_5_vl_text",
    "qwen2_vl_text",
    "qwen3_omni_moe_text",
    "qwen3_vl_moe_text",
    "qwen3_vl_text",
]
SIZED = [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in CAUSE] + INNER

ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What a type needs before Transformers can run it.
NEEDS = {
    "blenderbot": {"encoder_layers": 24},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "xmod": {"default_language": "en_XX"},
}


def load(fields):
    config_class = transformers.CONFIG_MAPPING[fields["model_type"]]
    return config_class.from_dict(copy.deepcopy(fields))


def runnable(kind, changes=None):
    """The config of a type that gives only the fields it must, as one written by hand does."""
    config_class = transformers.CONFIG_MAPPING[kind]
    fields = {"model_type": kind} | NEEDS.get(kind, {})
    if hasattr(config_class, "is_decoder"):
        fields["is_decoder"] = True
    if "text_config" in config_class.sub_configs:
        # Some of these give their text model other sizes if it is left out altogether.
        return fields | {"text_config": changes or {}}
    return fields | (changes or {})


def measure(fields):
    config = load(fields)
    if config.model_type == "gemma3n":
        config = config.text_config  # Its vision tower needs the package timm.
    if config.model_type in INNER and config.model_type != "mistral4":
        # The parts of the rotation for time, height and width must add up to a head's pairs.
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        pairs = (int(dim * config.rope_parameters.get("partial_rotary_factor", 1)) + 1) // 2
        config.rope_parameters["mrope_section"] = [2, 2, pairs - 4]
    return 4 * cached_elements(hollow_model(config))


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def without_defaults(config):
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    fields = {k: v for k, v in saved(config).items() if k not in defaults or v != defaults[k]}
    if "text_config" in fields:
        fields["text_config"] = without_defaults(config.text_config)
    return fields | {"model_type": config.model_type}


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Building models sets off full collections, which would walk all of PyTorch each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def size(tmp_path):
    """The first row of the answer in float32, or the refusal."""

    def run(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        options = ["--memory", "1TiB", "--model", tmp_path, "--format", "float32", "--json"]
        done = subprocess.run([PROGRAM, "replay", *options], input=b"", capture_output=True)
        answer = json.loads(done.stdout)
        if done.returncode == 0:
            return answer[0]
        assert done.returncode == 2
        assert "--bytes-per-token" in answer["error"]
        return answer

    return run


def check(size, fields):
    """Compares three ways to write one config with the model's cache, and returns the bytes."""
    expected, config = measure(fields), load(fields)
    for written in (fields, saved(config), without_defaults(config)):
        row = size(written)
        assert row.get("capacity_blocks") == 2**40 // (512 * expected), (row, expected, written)
        assert (row["bytes_per_token"], row["model_warnings"]) == (expected, [])
    return expected


@pytest.mark.parametrize("kind", CAUSE)
def test_a_type_without_plain_keys_and_values_is_refused(size, kind):
    assert kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    fields = {"model_type": kind, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
    assert CAUSE[kind] in size(fields).get("error", "")


@pytest.mark.parametrize("kind", SIZED)
def test_a_type_at_its_default_size(size, kind):
    fields = runnable(kind)
    expected = check(size, fields)

    # Under a type that is not known, its fields still give the right size or a refusal. Only
    # MiMo's do not show that its windowed layers have twice the KV heads.
    text = saved(load(fields).get_text_config(decoder=True)) | {"model_type": "novel"}
    row = size(text)
    if "error" not in row and kind != "mimo_v2_flash":
        assert row["bytes_per_token"] == expected
        assert "novel" in row["model_warnings"][0]


def own_names(kind, **sizes):
    config_class = transformers.CONFIG_MAPPING[kind]
    names = dict(config_class.attribute_map)
    for prefix in ("", "num_"):
        if hasattr(config_class, f"{prefix}decoder_layers"):
            names["num_hidden_layers"] = f"{prefix}decoder_layers"
            names["num_attention_heads"] = f"{prefix}decoder_attention_heads"
    return {names.get(name, name): value for name, value in sizes.items()}


# What else must change for a type to have two layers.
SMALL = {
    "dory": {"n_input_layers": 1, "n_output_layers": 0},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}
# These cannot run unless their heads add up to the hidden size.
WHOLE_HEADS = {"bitnet", "glm4v_text", "olmoe", "qwen2_5_vl_text", "qwen2_vl_text"}


# A multimodal type's text model is tried under its own type, where it has one.
@pytest.mark.parametrize("kind", [kind for kind in SIZED if f"{kind}_text" not in SIZED])
def test_a_type_at_other_sizes(size, kind):
    """At the default sizes, a fixed default often equals what the other fields would give."""
    text = load(runnable(kind)).get_text_config(decoder=True)
    first = text.per_layer_config[0]
    latent = hasattr(first, "kv_lora_rank")
    heads = first.num_attention_heads * (1 if latent else 2)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": heads, "hidden_size": 96 * heads}
    changes = own_names(text.model_type, **sizes) | SMALL.get(text.model_type, {})
    before = check(size, runnable(kind, changes))
    if latent:
        return

    # Only a field that the model ignores, or cannot run with, may be refused.
    accepted = dict(changes)
    for name, value in {"num_key_value_heads": heads // 2, "head_dim": 192}.items():
        if name == "head_dim" and kind in WHOLE_HEADS:
            continue
        fields = runnable(kind, changes | {name: value})
        if "error" not in size(fields):
            accepted[name] = value
            continue
        with contextlib.suppress(RuntimeError, AttributeError):
            assert measure(fields) == before, name
    if accepted != changes:
        fields = runnable(kind, accepted)
        assert size(fields)["bytes_per_token"] == measure(fields)


SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"num_hidden_layers": 8, "global_head_dim": 384, "num_global_key_value_heads": 2}
SPARSE = {"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 64}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dbrx", {"n_layers": 2, "attn_config": NEEDS["dbrx"]["attn_config"] | {"kv_n_heads": 4}}),
        ("deepseek_v3", {"num_hidden_layers": 2, "kv_lora_rank": 96, "qk_rope_head_dim": 32}),
        ("deepseek_v32", {"num_hidden_layers": 2, "index_head_dim": 192}),
        ("dory", {"num_hidden_layers": 19, "n_recurrent_loops": 4}),
        ("dory", {"num_hidden_layers": 19, "recurrent_kv_cache_mode": "last_loop"}),
        ("dots3_note_text", {"num_hidden_layers": 6, "use_dsa": False, "swa_kv_lora_rank": 256}),
        ("dots3_note_text", {"num_hidden_layers": 3, "use_sliding_window": False}),
        ("falcon", {"num_hidden_layers": 2, "multi_query": False}),
        (
            "falcon",
            {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8}
            | {"new_decoder_architecture": True, "num_kv_heads": 2},
        ),
        ("gemma3n_text", {"num_hidden_layers": 7, "num_kv_shared_layers": 2}),
        ("gemma4", GEMMA4),
        ("gemma4", GEMMA4 | {"attention_k_eq_v": True}),
        ("gemma4_unified", GEMMA4 | {"attention_k_eq_v": True, "num_kv_shared_layers": 2}),
        ("gemma4_text", {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, SLIDING]}),
        ("glm_moe_dsa", {"num_hidden_layers": 7, "index_topk_freq": 3}),
        ("glm_moe_dsa", {"num_hidden_layers": 4, "index_topk_pattern": "FSSF"}),
        ("gpt_bigcode", {"n_layer": 2, "multi_query": False}),
        ("hrm_text", {"num_hidden_layers": 2, "H_cycles": 3, "L_cycles": 1}),
        ("jetmoe", {"num_hidden_layers": 2, "kv_channels": 48, "num_key_value_heads": 4}),
        ("longcat_flash", {"num_layers": 3}),
        ("mimo_v2_flash", {"num_hidden_layers": 7, "v_head_dim": 64}),
        ("minimax_m3_vl_text", {"num_hidden_layers": 3, "sparse_attention_config": SPARSE}),
        ("mllama", {"num_hidden_layers": 5, "cross_attention_layers": [1, 2]}),
    ],
)
def test_the_fields_of_a_family(size, kind, changes):
    check(size, runnable(kind, changes))


@pytest.mark.parametrize("kind", ["deepseek_v3", "minicpm3", "longcat_flash"])
def test_latent_attention_counts_what_keys_and_values_are_made_from(size, kind):
    """That is the output of one projection in each attention, whatever form a cache keeps."""
    fields = runnable(kind, {"num_hidden_layers": 2})
    modules = hollow_model(load(fields)).named_modules()
    widths = [module.out_features for name, module in modules if name.endswith("_with_mqa")]
    assert size(fields)["bytes_per_token"] == 4 * sum(widths)


def test_a_multimodal_type_gives_its_text_model_the_right_defaults(size):
    known = 0
    for kind in transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if "text_config" not in transformers.CONFIG_MAPPING[kind].sub_configs:
            continue
        for fields in ({"model_type": kind}, {"model_type": kind, "text_config": {}}):
            row = size(fields)
            if "error" not in row:
                known += 1
                assert row["bytes_per_token"] == size(saved(load(fields)))["bytes_per_token"], kind
    assert known > 50
