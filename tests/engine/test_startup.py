"""Loading, and what is refused at start-up."""

import json
import shutil
import subprocess
import threading
import warnings
from unittest.mock import Mock

import families
import models
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from traffic import among, probes

from isotoken import LLM, RequestError, SamplingParams, StartupError
from isotoken.engine.checkpoint.dummy import DummyWeights
from isotoken.engine.config import EngineConfig
from isotoken.engine.model.layers.rope import Rope
from isotoken.engine.ranks.group import Place
from isotoken.engine.start import assembly, devices, memory, resolve, stored
from isotoken.engine.start.devices import device_of
from isotoken.kernels.ops import open_ops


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
        ({"model_type": "phimoe"}, "mixture of experts of the type 'phimoe'"),
        ({"model_type": "t5"}, "an encoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a decoder-only"),
        ({"model_type": "bert", "architectures": None}, "a mask other than a causal one"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "later tokens"),
        ({"model_type": "bloom"}, "outside transformers' attention interface"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "repository's own code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by the method 'hqq'"),
        ({"hidden_act": "mish"}, "mish"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"head_dim": 514}, "heads of width 514"),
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
        ({"arithmetic": "hopper", "deterministic": False}, "hopper does not go with"),
        ({"arithmetic": "hopper", "portable": True}, "portable does not go with arithmetic"),
        ({"arithmetic": "hopper", "dtype": "float32"}, "needs --dtype bfloat16 or float16"),
        ({"arithmetic": "ampere"}, "'auto', 'portable' or 'hopper'"),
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


@pytest.mark.parametrize(
    ("family", "ours", "theirs"), [("llama", 384, 333), ("llama", 333, 384), ("granite", 384, 333)]
)
def test_a_draft_whose_vocabulary_is_padded_otherwise_guesses_well(tmp_path, family, ours, theirs):
    """The narrower model is the wider one without its last rows."""
    wide = models.write_tiny(tmp_path / "384", family, vocab_size=384)
    narrow = shutil.copytree(wide, tmp_path / "333")
    edit(narrow / "config.json", vocab_size=333)
    weights = load_file(wide / "model.safetensors")
    cut = {name: weight[:333] for name, weight in weights.items() if len(weight) == 384}
    save_file(weights | cut, narrow / "model.safetensors")
    prompts = [[5, 6, 7], [5, ours - 1]]
    params = SamplingParams(max_tokens=24, seed=0, temperature=0, logprobs=1, ignore_eos=True)
    with LLM(tmp_path / str(ours), device="cpu") as llm:
        expected = [result.outputs for result in llm.generate(prompts, params)]
    with LLM(tmp_path / str(ours), device="cpu", spec_model=tmp_path / str(theirs)) as llm:
        llm.engine.speculator._drafter.cost = 0.01  # as a smaller model would
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
        assert llm.engine.stats.accepted_guesses > 12


def test_a_draft_of_another_size_needs_a_tokenizer_to_show_that_it_is_padding(
    tiny_llama, config_only
):
    assert "it has 5000 tokens, not 333" in refusal(tiny_llama, spec_model=config_only)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_float16_is_refused_where_activations_would_overflow(tiny_of, family):
    assert "overflow float16: pass --dtype bfloat16" in refusal(tiny_of(family), dtype="half")
    assert fingerprint(tiny_of(family), dtype="half", portable=True)


def test_a_gemma_that_is_stored_in_float16_is_refused_on_a_gpu_alone(tmp_path, monkeypatch):
    folder = models.write_tiny(tmp_path, "gemma2", torch.float16)
    assert fingerprint(folder)
    monkeypatch.setattr(resolve, "device_of", lambda config, place: torch.device("cuda"))
    assert "pass --dtype bfloat16" in refusal(folder)


@pytest.mark.parametrize(
    ("build", "complaint", "reason"),
    [
        (None, None, "it is a build without CUDA"),
        ("13.0", None, "it finds none, or no NVIDIA driver"),
        ("13.0", "The driver\nis too old. (Triggered internally at x)", "The driver is too old."),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, caplog, build, complaint, reason):
    def is_available():
        if complaint:
            warnings.warn(complaint, stacklevel=1)
        return False

    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # which needs no working driver
    assert refusal("any", device="cuda").endswith(f"can use no GPU: {reason}")
    assert device_of(EngineConfig(), Place(0, 1, 0, 1)).type == "cpu"
    assert [line.endswith(reason) for line in caplog.messages] == ([True] if build else [])


def test_weights_that_memory_is_short_for_give_the_same_bits_from_disk(
    tiny_llama, monkeypatch, caplog
):
    with LLM(tiny_llama, device="cpu") as llm:
        expected = llm.fingerprint, among(llm, probes()[:2], [])
    assert "from disk" not in caplog.text
    spare = iter([(tiny_llama / "model.safetensors").stat().st_size, 2**30])
    monkeypatch.setattr(memory, "_spare_on_host", lambda: next(spare))
    with LLM(tiny_llama, device="cpu") as llm:
        assert (llm.fingerprint, among(llm, probes()[:2], [])) == expected
    assert caplog.text.count("from disk") == 1


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (PermissionError(13, "Permission denied", "/.triton"), "'/.triton'; Triton needs a folder"),
        (RuntimeError("Failed to find C compiler."), "needs a C compiler and Python's headers"),
        (subprocess.CalledProcessError(1, "gcc"), "needs a C compiler and Python's headers"),
        (torch.OutOfMemoryError(), "too little free memory"),
    ],
)
def test_what_a_gpus_machine_lacks_is_said_in_one_line(tiny_llama, monkeypatch, error, reason):
    monkeypatch.setattr(resolve, "device_of", lambda config, place: torch.device("cuda"))
    monkeypatch.setattr(assembly, "open_ops", Mock(side_effect=error))
    assert reason in refusal(tiny_llama)


def test_a_gpus_first_kernel_is_launched_while_the_model_is_resolved(tiny_llama, monkeypatch):
    ops = open_ops(torch.device("cpu"), torch.bfloat16)
    launched = threading.Event()
    take_rows = ops.take_rows
    parse_config = stored.parse_config
    monkeypatch.setattr(ops, "take_rows", lambda *given: (take_rows(*given), launched.set())[0])
    monkeypatch.setattr(stored, "parse_config", lambda c: launched.wait(60) and parse_config(c))
    monkeypatch.setattr(devices, "open_ops", lambda *_: ops)
    monkeypatch.setattr(resolve, "device_of", lambda config, place: torch.device("cuda"))
    resolved = resolve.resolve(EngineConfig(model=tiny_llama), Place(0, 1, 0, 1))
    assert resolved.served.stored.config.model_type == "llama"


@pytest.mark.gpu
def test_a_gpus_first_kernel_can_be_launched_from_a_thread(monkeypatch):
    launch = devices._launch_one
    finished = []
    monkeypatch.setattr(devices, "_launch_one", lambda ops: finished.append(launch(ops)))
    with devices.warming_up(torch.device("cuda", 0)):
        pass
    assert finished == [None]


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
