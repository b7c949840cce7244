"""Mixtures of experts keep all that a dense model promises.

test_accuracy.py checks them against transformers, and test_ranks.py across ranks.
"""

import hashlib
import json
import shutil

import families
import models
import pytest
import torch
from harness import logits_of, ops_for
from models import TINY_LENGTH, echoes, random_tokens
from safetensors.torch import load_file, save_file
from traffic import (
    alone,
    among,
    crowd,
    generate,
    overlap_as_on_a_gpu,
    plain_probes,
    probes,
    promised,
    record_steps,
    repeating,
    swelling,
)
from transformers import AutoModelForCausalLM

from isotoken import LLM, GenerationError, SamplingParams, StartupError
from isotoken.engine.model.shard import Shard
from isotoken.engine.model.table import WeightTable
from isotoken.engine.start.stored import StoredModel
from isotoken.kernels.ops import PORTABLE

# If one changes, replies have changed, and the portable bits are frozen.
DIGESTS = {
    3: {
        "qwen3_moe": "7a67870f40494cad",
        "qwen2_moe": "5fb3123629bd704d",
        "mixtral": "d646b6c263a29757",
        "granitemoe": "51f3bbb82172c402",
        "olmoe": "e538dc6b2b9c7dee",
        "glm4_moe": "e41accdab3268d27",
        "gpt_oss": "fbaacf47c0bc2507",
    }
}
CAPACITY = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 512, "max_num_seqs": 32}
CRAMPED = {"kv_cache_tokens": TINY_LENGTH, "max_num_batched_tokens": 47, "max_num_seqs": 12}


def loaded(folder, device="cpu", dummy=False):
    stored = StoredModel.open(str(folder), None)
    ops = ops_for(device)
    return stored.spec.load(WeightTable(ops, stored.weights(dummy), torch.bfloat16), Shard(), 512)


def run(model, tokens):
    """The logits, and each router's choices."""
    routed = []
    return logits_of(model, tokens, routed), routed


def with_config(source, folder, **changes):
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("family", families.EXPERTS)
def test_each_family_gives_the_known_portable_bits(tmp_path, family, device):
    folder = models.write_everywhere_alike(tmp_path, family)
    with LLM(folder, device=device, portable=True, enforce_eager=True, **CAPACITY) as llm:
        replies = json.dumps(among(llm, echoes(1, 60, 590), []))
    assert hashlib.sha256(replies.encode()).hexdigest()[:16] == DIGESTS[PORTABLE.version][family]


def pytest_generate_tests(metafunc):
    """On the CPU, three families stand for all, unless --every-family is given."""
    if metafunc.function is test_replies_of_every_kind_are_the_same_under_all_disturbances:
        everything = metafunc.config.getoption("every_family")
        on_cpu = families.EXPERTS if everything else ["qwen2_moe", "glm4_moe", "gpt_oss"]
        on_gpu = [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in families.EXPERTS]
        metafunc.parametrize(("kind", "family"), [("cpu", name) for name in on_cpu] + on_gpu)


def test_replies_of_every_kind_are_the_same_under_all_disturbances(tiny_of, kind, family):
    options = {"model": tiny_of(family), "device": kind}
    with LLM(**options, **CAPACITY, enable_prefix_caching=False) as quiet:
        results = [generate(quiet, [probe])[0] for probe in probes()]
        expected = list(map(promised, results))
        assert among(quiet, probes(), crowd(0, 20)) == expected
        repeats = repeating()[:1]
        repeated = alone(quiet, repeats)
    with LLM(**options, **CRAMPED, spec_method="ngram", enforce_eager=True, threads=1) as llm:
        overlap_as_on_a_gpu(llm)
        steps = record_steps(llm)
        assert among(llm, probes(), crowd(1, 10, max_tokens=70) + swelling(12)) == expected
        _, warm = (generate(llm, probes()[4:5])[0] for _ in range(2))
        assert promised(warm) == expected[4]
        assert among(llm, repeats, crowd(0, 3)) == repeated
        stats = llm.engine.stats
        assert max(steps) == 47 and warm.usage.cached_tokens == 448
        assert stats.preemptions and 0 < stats.accepted_guesses < stats.guesses
        for (prompt, _), result in zip(plain_probes()[:4], results, strict=False):
            assert_that_an_echo_has_the_generated_logprobs(llm, prompt, result.outputs[0])


def assert_that_an_echo_has_the_generated_logprobs(llm, prompt, choice):
    scoring = SamplingParams(echo=True, logprobs=3, max_tokens=0)
    [scored] = llm.generate([prompt + choice.token_ids], scoring)
    assert scored.prompt_logprobs[len(prompt) :] == choice.token_logprobs
    assert scored.prompt_top_logprobs[len(prompt) :] == choice.top_logprobs


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe", "olmoe", "glm4_moe", "gpt_oss"])
def test_the_cpu_keeps_the_promise_in_the_hopper_arithmetic(tiny_of, family):
    options = {"model": tiny_of(family), "device": "cpu", "arithmetic": "hopper"}
    with LLM(**options, **CRAMPED, enable_prefix_caching=False) as llm:
        [(prompt, params)] = echoes(60)
        [result] = llm.generate([prompt], params.model_copy(update={"logprobs": 3}))
        assert_that_an_echo_has_the_generated_logprobs(llm, prompt, result.outputs[0])
        assert among(llm, echoes(60), crowd(0, 3, longest=30)) == among(llm, echoes(60), [])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", families.EXPERTS)
def test_a_busy_hopper_gpu_has_the_cpus_fingerprint_and_bits(tiny_of, family, dtype):
    options = {"model": tiny_of(family), "arithmetic": "hopper", "dtype": dtype, **CAPACITY}
    seen = []
    for device, others in ("cpu", []), ("cuda", crowd(0, 20)):
        with LLM(**options, device=device) as llm:
            seen.append((llm.fingerprint, among(llm, echoes(1, 60, 590), others)))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_the_hubs_tensors_and_transformers_own_give_the_same_bits(tiny_of, tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(tiny_of(family))
    model.save_pretrained(tmp_path, save_original_format=False)
    folders = tiny_of(family), tmp_path
    hubs, own = (load_file(folder / "model.safetensors").keys() for folder in folders)
    assert hubs != own
    assert torch.equal(*(run(loaded(folder), random_tokens(0, 40))[0] for folder in folders))


def test_routers_choose_the_experts_that_transformers_chooses(tiny_of):
    tokens = random_tokens(0, 100)
    model = AutoModelForCausalLM.from_pretrained(
        tiny_of("qwen3_moe"), dtype=torch.float32, experts_implementation="eager"
    )
    logits = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    _, routed = run(loaded(tiny_of("qwen3_moe")), tokens)
    assert torch.stack(routed).tolist() == torch.stack(logits).topk(3).indices.tolist()


def test_a_correction_keeps_its_fp32_bits_in_a_bf16_model(tiny_of, tmp_path):
    shutil.copytree(tiny_of("glm4_moe"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny_of("glm4_moe") / "model.safetensors")
    correction = 30 + torch.arange(15) / 1000  # all alike in bf16
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = correction
    save_file(tensors, tmp_path / "model.safetensors")
    assert torch.equal(loaded(tmp_path).layers[1].feed_forward.router.correction, correction)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_a_row_of_nans_fails_its_own_request_only(tiny_of, tmp_path, family, device):
    """Its router's logits are NaN too, and it shares its step with the other request."""
    shutil.copytree(tiny_of(family), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny_of(family) / "model.safetensors")
    tensors["model.embed_tokens.weight"][332] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    params = SamplingParams(seed=1, logprobs=1)
    with LLM(tmp_path, device=device, enforce_eager=True, **CAPACITY) as llm:
        [expected] = llm.generate([5, 6], params)
        with pytest.raises(GenerationError, match=r"prompt 0 failed: .* NaN") as failure:
            llm.generate([[332] * 100, [5, 6]], params)
    assert failure.value.results == [None, expected]


@pytest.mark.parametrize(
    ("family", "module"),
    [("granitemoe", "block_sparse_moe"), ("mixtral", "block_sparse_moe"), ("gpt_oss", "mlp")],
)
def test_experts_that_llm_compressor_stores_apart_give_the_same_bits(
    tiny_of, tmp_path, family, module
):
    stored = load_file(tiny_of(family) / "model.safetensors")
    tensors = {k: v for k, v in stored.items() if ".experts." not in k and "put_linear" not in k}
    model = AutoModelForCausalLM.from_pretrained(tiny_of(family))
    for name, fused in model.state_dict().items():
        if ".experts." not in name:
            continue
        kind = "bias" if name.endswith("bias") else "weight"
        if family == "gpt_oss" and kind == "weight":
            fused = fused.mT
        parts = {"down": fused}
        if "gate_up" in name:
            halves = (fused[:, ::2], fused[:, 1::2]) if family == "gpt_oss" else fused.chunk(2, 1)
            parts = dict(zip(["gate", "up"], halves, strict=True))
        at = f"model.layers.{name.split('.')[2]}.{module}.experts"
        for part, stack in parts.items():
            for expert, tensor in enumerate(stack):
                tensors[f"{at}.{expert}.{part}_proj.{kind}"] = tensor.contiguous().clone()
    save_file(tensors, with_config(tiny_of(family), tmp_path) / "model.safetensors")
    tokens = random_tokens(0, 50)
    assert torch.equal(run(loaded(tmp_path), tokens)[0], run(loaded(tiny_of(family)), tokens)[0])


def test_a_missing_expert_is_refused_by_name(tiny_of, tmp_path):
    tensors = load_file(tiny_of("mixtral") / "model.safetensors")
    del tensors[name := "model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    save_file(tensors, with_config(tiny_of("mixtral"), tmp_path) / "model.safetensors")
    with pytest.raises(StartupError, match=f"has no tensor {name}"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, but .* is 5"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, "layer_types in the family mixtral"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("qwen3_moe", {"num_local_experts": 9.5}, "9.5"),
        ("olmoe", {"sliding_window": 9}, "sliding_window in OLMoE"),
        ("glm4_moe", {"n_group": 4}, "n_group is 4, but 15 experts"),
        ("glm4_moe", {"topk_group": 6}, "topk_group is 6, but n_group is 5"),
        ("glm4_moe", {"topk_group": 1}, "topk_group keeps 3 experts"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "a swiglu_alpha of 1.0"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(tiny_of, tmp_path, family, changes, message):
    with pytest.raises(StartupError, match=message):
        StoredModel.open(str(with_config(tiny_of(family), tmp_path, **changes)), None)


@pytest.mark.parametrize("family", families.EXPERTS)
def test_dummy_weights_reach_every_expert(tiny_of, tmp_path, family):
    model = loaded(with_config(tiny_of(family), tmp_path), dummy=True)
    logits, routed = run(model, random_tokens(0, 200))
    assert logits.isfinite().all()
    reached = [len(choices.unique()) for choices in routed]
    assert reached == [model.routers.experts] * model.routers.layers


def test_dummy_routers_spread_a_text_evenly_at_any_depth(tiny_of, tmp_path):
    """Unless attention is damped, a deep model's tokens grow alike and meet the same experts."""
    shape = {"num_hidden_layers": 48, "hidden_size": 128, "head_dim": 64, "vocab_size": 1000}
    experts = {"num_local_experts": 24, "moe_intermediate_size": 8}
    model = loaded(with_config(tiny_of("qwen3_moe"), tmp_path, **shape, **experts), dummy=True)
    _, routed = run(model, list(range(128)))
    loads = torch.stack([choices.flatten().bincount(minlength=24) for choices in routed]).float()
    # By chance alone, a load's variance is about its mean.
    assert loads.shape == (48, 24) and (loads.var(1) / loads.mean(1)).mean() < 1.5
