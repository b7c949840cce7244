"""The transformers route refuses what it cannot keep the promise for, or would get wrong."""

import models
import pytest
import torch
from models import largest_error, random_tokens
from transformers.models.olmo2 import modeling_olmo2

from isotoken import LLM, StartupError


@pytest.fixture
def plant(monkeypatch):
    """Changes what OLMo 2's MLP returns."""

    def plant(change):
        own = modeling_olmo2.Olmo2MLP.forward
        monkeypatch.setattr(
            modeling_olmo2.Olmo2MLP, "forward", lambda mlp, x: change(mlp, own(mlp, x))
        )

    return plant


def test_code_whose_bits_follow_the_batch_runs_only_without_the_promise(tiny_of, plant):
    folder = tiny_of("olmo2")
    plant(lambda mlp, x: x + 1e-7 * x.shape[1])
    with pytest.raises(StartupError, match=r"other bits when chunked; --no-deterministic"):
        LLM(folder, device="cpu")
    assert largest_error(folder, random_tokens(0, 100), deterministic=False) < 1e-3


@pytest.mark.parametrize("deterministic", [True, False])
def test_code_that_mixes_tokens_outside_attention_is_refused(tiny_of, plant, deterministic):
    folder = tiny_of("olmo2")
    plant(lambda mlp, x: x.cumsum(1))
    with pytest.raises(StartupError, match="mixes tokens outside attention"):
        LLM(folder, device="cpu", deterministic=deterministic)


def test_code_that_reads_a_swapped_weight_is_refused(tiny_of, plant):
    folder = tiny_of("olmo2")
    plant(lambda mlp, x: x + mlp.up_proj.weight[0])
    with pytest.raises(StartupError, match="NaN"):
        LLM(folder, device="cpu")


@pytest.mark.gpu
def test_code_that_waits_for_the_gpu_runs_without_graphs(tiny_of, plant):
    folder = tiny_of("olmo2")
    options = {"kv_cache_tokens": 2048, "max_num_batched_tokens": 64}
    with LLM(folder, device="cuda", **options) as llm:
        assert len(llm.engine.runner.graphs) > 0
    plant(lambda mlp, x: x * x.new_ones(1).item())
    with LLM(folder, device="cuda", **options) as llm:
        assert len(llm.engine.runner.graphs) == 0


def test_attention_sinks_are_refused(tmp_path, monkeypatch):
    folder = models.write_tiny(tmp_path, "olmo2")
    own = modeling_olmo2.Olmo2Attention.forward

    def with_sinks(*args, **options):
        return own(*args, **options, s_aux=torch.zeros(4))

    monkeypatch.setattr(modeling_olmo2.Olmo2Attention, "forward", with_sinks)
    with pytest.raises(StartupError, match="attention with s_aux"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"portable": True}, "never portable"),
        ({"arithmetic": "hopper"}, "never hopper"),
        ({"tensor_parallel_size": 2}, "one rank only"),
    ],
)
def test_it_is_never_portable_or_sharded(tiny_of, options, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(tiny_of("granite"), device="cpu", **options)


def test_tied_weights_are_held_once_and_none_stays_in_a_module(tiny_of):
    with LLM(tiny_of("granite"), device="cpu") as llm:
        model = llm.engine.runner.model
    matrices = [p for module in model.modules for p in module.parameters() if p.dim() == 2]
    assert max(weight.untyped_storage().nbytes() for weight in matrices) == 4
    assert len(model._packed) == len(model.matrices) + 1
