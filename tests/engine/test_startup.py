"""Loading, and what is refused at start-up."""

import json
import shutil

import families
import models
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from traffic import among, probes

from isotoken import LLM, RequestError, SamplingParams, StartupError
from isotoken.engine.checkpoint.dummy import DummyWeights
from isotoken.engine.model.layers.rope import Rope


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def fingerprint(model, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.fingerprint


def refusal(model, **options):
    with pytest.raises(StartupError) as error:
        LLM(model, **{"device": "cpu"} | options)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "state-space"),
        ({"model_type": "mixtral"}, "mixture of experts"),
        ({"model_type": "t5"}, "an encoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a decoder-only"),
        ({"model_type": "bert", "architectures": None}, "a mask other than a causal one"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "later tokens"),
        ({"model_type": "bloom"}, "outside transformers' attention interface"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "repository's own code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "mish"}, "mish"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.o_proj.bias"),
        ({"head_dim": 258}, "heads of width 258"),
        (families.rope("spiral"), "RoPE type 'spiral'"),
        (families.rope("spiral") | {"model_type": "olmo2"}, "RoPE type 'spiral'"),
        (families.rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (families.longrope(11, original_max_position_embeddings=99), "12 positive numbers"),
        ({"model_type": "olmo2"}, "no tensor model.layers.0.self_attn.q_norm"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": -1}}, "rope_theta"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"architectures": 5}, "architectures"),
        ({"architectures": ["MyForCausalLM"], "auto_map": {"AutoModel": "a.B"}}, "own code"),
        ({"text_config": 5}, "text_config is 5"),
        ({"num_attention_heads": None}, "config.json is not valid"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "phi3", "layer_types": ["full_attention"] * 2}, "layer_types in Phi-3"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "both rope_scaling and"),
        (families.rope("yarn", factor=2.0, rope_theta=1), "rope_theta is 1"),
        (families.rope("llama3", low_freq_factor=2.0, high_freq_factor=2.0, factor=8.0), "above 2"),
        (families.rope("llama3", low_freq_factor=1, high_freq_factor=4, factor=None), "factor is"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 171}, "but the config says (171, 102)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_model_that_would_be_served_wrongly_is_refused(folder, changes, reason):
    edit(folder / "config.json", **changes)
    assert reason in refusal(folder)


def test_damaged_or_missing_files_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors is damaged" in refusal(folder)
    weights.rename(folder / "pytorch_model.bin")
    assert "only safetensors" in refusal(folder)
    (folder / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "config.json" in refusal(folder)
    assert "neither a folder nor" in refusal("./no/such/folder")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_tokens": 512}, "--max-model-len 512"),
        ({"kv_cache_tokens": 10**13}, "tokens fit"),
        ({"max_model_len": 5000}, "only 1280 positions"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"threads": 1000}, "NUMBA_NUM_THREADS"),
        ({"revision": "main"}, "is a folder"),
        ({"chat_template": "missing.jinja"}, "neither a template nor"),
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
        ({"portable": True, "deterministic": False}, "does not go with"),
        ({"tensor_parallel_size": 3}, "fit only the sizes 1, 2, 6"),
        ({"distributed_backend": "gloo"}, "needs a tensor_parallel_size"),
        ({"distributed_backend": "nccl", "tensor_parallel_size": 2}, "needs GPUs"),
        ({"max_seqs": 3}, "no such option"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_option_that_cannot_be_honoured_is_refused(tiny_llama, options, reason):
    assert reason in refusal(tiny_llama, **options)


@pytest.mark.gpu
def test_too_little_gpu_memory_is_refused(tiny_llama):
    assert "--gpu-memory-utilization" in refusal(
        tiny_llama, device="cuda", gpu_memory_utilization=1e-3
    )


def test_older_config_spellings_and_a_byte_order_mark_give_the_same_replies(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 5e4, "factor": 2.0}
    new = models.write_tiny(tmp_path / "new", "llama", rope_parameters=rope)
    old = shutil.copytree(new, tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e4, "rope_scaling": {"type": "linear", "factor": 2.0}}
    config["torch_dtype"] = config.pop("dtype")
    (old / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    with LLM(new, device="cpu") as first, LLM(old, device="cpu") as second:
        assert among(first, probes()[:3], []) == among(second, probes()[:3], [])


def test_tensors_that_the_config_leaves_unused_get_a_warning(folder, caplog):
    fingerprint(folder)
    assert "unused" not in caplog.text
    edit(folder / "config.json", num_hidden_layers=1)
    fingerprint(folder)
    assert "9 stored tensors unused: ['model.layers.1." in caplog.text


def test_a_draft_whose_learned_positions_end_too_soon_is_refused(tiny_llama, tmp_path):
    draft = models.write_tiny(tmp_path, "gpt2", max_position_embeddings=256)
    assert "pass --max-model-len 256" in refusal(tiny_llama, spec_model=draft)


def test_a_stored_head_is_used_even_if_the_config_says_it_is_tied(tiny_llama, folder):
    edit(folder / "config.json", tie_word_embeddings=True)
    with LLM(tiny_llama, device="cpu") as first, LLM(folder, device="cpu") as second:
        assert among(first, probes()[:1], []) == among(second, probes()[:1], [])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_weights_of_eight_bits_are_refused(folder, tiny_llama, dtype):
    weights = load_file(tiny_llama / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].to(dtype)
    save_file(weights, folder / "model.safetensors")
    assert str(dtype) in refusal(folder)


@pytest.fixture
def config_only(tmp_path):
    config = {
        "model_type": "qwen3",
        "hidden_size": 72,
        "intermediate_size": 131,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 40,
        "vocab_size": 5000,
        "max_position_embeddings": 1280,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_dummy_weights_need_only_a_config(config_only):
    with LLM(config_only, device="cpu", load_format="dummy") as llm:
        [choice] = llm.generate([4999], SamplingParams(max_tokens=3))[0].outputs
        assert (len(choice.token_ids), choice.text) == (3, "")
        with pytest.raises(RequestError, match="needs a tokenizer"):
            llm.generate("Text")


def test_dummy_weights_are_near_normal_and_the_same_on_every_device(device):
    make = DummyWeights(torch.bfloat16).tensor
    weight = make("a", (1000, 999), torch.device(device)).cpu()
    assert torch.equal(weight, make("a", (1000, 999), torch.device("cpu")))
    assert weight.float().std() == pytest.approx(0.02, rel=0.01)
    assert weight.float().mean() == pytest.approx(0, abs=1e-4)
    flat = weight.float().flatten()
    other = make("b", (1000, 999), torch.device("cpu")).flatten()
    assert (torch.stack([flat, flat.roll(1), other]).corrcoef() - torch.eye(3)).abs().max() < 0.005


def test_the_rope_table_is_right_to_the_last_place_at_long_contexts():
    table = Rope(theta=256.0, width=16).table(head_width=16, positions=131_072)
    angles = np.arange(131_072)[:, None] * 0.5 ** np.arange(8)  # exact in fp32
    np.testing.assert_allclose(
        table, np.hstack([np.cos(angles), np.sin(angles)]), atol=6e-8, rtol=0
    )
