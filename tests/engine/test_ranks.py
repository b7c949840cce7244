"""Tensor parallelism, with real ranks over gloo: one rank's bits, and no rank left behind."""

import collections
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import families
import models
import psutil
import pytest
import torch
import traffic
from harness import logits_of, ops_for, same_bits
from traffic import among, generate, probes, promised

from isotoken import LLM, RankLost, SamplingParams, StartupError
from isotoken.engine.model.shard import Shard
from isotoken.engine.model.table import WeightTable
from isotoken.engine.ranks.group import Group
from isotoken.engine.run.plans import Compute
from isotoken.engine.start import assembly, provenance, startup
from isotoken.engine.start.stored import StoredModel
from isotoken.kernels.ops import PENDING

CAPACITY = {"kv_cache_tokens": 2048, "max_num_batched_tokens": 300, "enforce_eager": True}
UNSEEDED = [
    {"temperature": 1.0, "repetition_penalty": 1.1},
    {"allowed_token_ids": [5, 6], "temperature": 0.3},
    {"structured_outputs": {"json": traffic.SCHEMA}},
]


def followers():
    return [p for p in psutil.Process().children() if "start.follower" in " ".join(p.cmdline())]


def held_weights(llm):
    model = llm.engine.runner.model
    matrices = *model.matrices, model.embedding, model.head
    return sum((m.experts or 1) * m.outputs * m.inputs for m in matrices)


def check_chains(one, many):
    """Token 5 is drawn until `min_tokens`, and then a guess at it is wrong."""
    forced = {"logit_bias": {5: 50, 6: 100}, "stop_token_ids": [6], "min_tokens": 14}
    requests = [([5] * 9, SamplingParams(seed=0, max_tokens=30, logprobs=2, **forced))] * 2
    traffic.overlap_as_on_a_gpu(many)
    chains = traffic.record_chains(many)
    assert traffic.alone(many, requests) == traffic.alone(one, requests)
    assert min(traffic.kept_and_wasted(chains)) > 0


def check_against_one_rank(model, ranks, requests, options, speculation):
    unseeded = [([5, 6] * 9, SamplingParams(max_tokens=24, logprobs=2, **s)) for s in UNSEEDED]
    parallel = {"tensor_parallel_size": ranks, "distributed_backend": "gloo", **speculation}
    with LLM(model, **options) as one, LLM(model, **options, **parallel) as many:
        assert len(followers()) == ranks - 1
        assert many.fingerprint == one.fingerprint
        assert held_weights(many) < 1.2 * held_weights(one) / ranks
        results = generate(many, unseeded + requests)
        seeded = [
            (prompt, params.model_copy(update={"seed": result.outputs[0].seed}))
            for (prompt, params), result in zip(unseeded, results, strict=False)
        ]
        assert list(map(promised, results)) == among(one, seeded + requests, [])
        assert many.engine.stats.accepted_guesses > 0
        if "spec_method" in speculation:
            check_chains(one, many)
    assert not followers()


@pytest.mark.parametrize(("family", "ranks"), [("gpt2", 2), ("gemma2", 4), ("olmoe", 2)])
def test_ranks_give_one_ranks_bits(tiny_of, tmp_path, device, family, ranks):
    """Some widths do not divide evenly, and at 4 each key-value head is held twice."""
    folder = tiny_of(family)
    draft = {"spec_model": models.write_draft(folder, tmp_path)}
    speculation = draft if ranks == 2 else {"spec_method": "ngram"}
    check_against_one_rank(folder, ranks, probes(), {"device": device, **CAPACITY}, speculation)


def test_three_ranks_give_one_ranks_bits_on_trained_weights():
    beams = [("Tea is", SamplingParams(beam_width=3, max_tokens=8, logprobs=1))]
    options = {"device": "cpu", "max_model_len": 256}
    check_against_one_rank(models.SMOLLM2, 3, beams, options, {"spec_method": "ngram"})


@pytest.mark.parametrize("family", families.OWN | families.EXPERTS | families.HYBRID)
def test_every_familys_shares_join_to_one_ranks_logits(tiny_of, family):
    """Threads stand in for the ranks, which makes it cheap to try every size that fits."""
    expected = sharded_logits(tiny_of(family), 1)[0]
    for ranks in {"llama": (2, 6), "mistral": (2,)}.get(family, (2, 4)):
        assert all(same_bits(logits, expected) for logits in sharded_logits(tiny_of(family), ranks))


def sharded_logits(folder, ranks):
    stored = StoredModel.open(str(folder), None)
    turn = threading.Condition()
    shares = collections.defaultdict(dict)

    def run(rank):
        def gather(x):  # only the thread that holds `turn` runs, so kernels never run at once
            joined = shares[next(calls)]
            joined[rank] = x
            turn.notify_all()
            assert turn.wait_for(lambda: len(joined) == ranks, timeout=60)
            return torch.stack([joined[each] for each in range(ranks)])

        with turn:
            calls = itertools.count()
            shard = Shard(rank, ranks, gather)
            ops = ops_for("cpu")
            table = WeightTable(ops, stored.weights(dummy=False), torch.bfloat16)
            decoder = stored.spec.load(table, shard, 300)
            return logits_of(decoder, models.random_tokens(0, 80))

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def test_ranks_are_sent_no_drawn_token_and_a_dead_one_fails_the_call(tiny_llama, monkeypatch):
    with LLM(tiny_llama, device="cpu", tensor_parallel_size=2) as llm:
        tell = Group.tell
        sent = []
        [follower] = followers()

        def telling(group, plans):
            sent.extend(t for plan in plans if isinstance(plan, Compute) for t in plan.spans.tokens)
            if len(sent) == 20:
                follower.kill()
            tell(group, plans)

        monkeypatch.setattr(Group, "tell", telling)
        for _ in range(2):
            with pytest.raises(RankLost, match="rank has died"):
                llm.generate([7, 8], SamplingParams(max_tokens=100, ignore_eos=True))
        assert sent[:20] == [7, 8] + [PENDING] * 18
        assert not followers()


def test_another_ranks_reason_for_failing_is_reported(tiny_llama, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")  # for new processes only
    with pytest.raises(StartupError, match="rank 1 failed: threads is 2"):
        LLM(tiny_llama, device="cpu", tensor_parallel_size=2, threads=2)
    assert not followers()


def test_ranks_with_different_fingerprints_are_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(provenance, "fingerprint", lambda parts: "as if from other weights")
    with pytest.raises(StartupError, match="rank 1 differs from rank 0"):
        LLM(tiny_llama, device="cpu", tensor_parallel_size=2)


@pytest.mark.gpu
def test_a_group_of_one_gathers_through_nccl_inside_cuda_graphs(tiny_llama, monkeypatch):
    """That is as far as one GPU can try NCCL."""
    options = {**CAPACITY, "enforce_eager": False, "device": "cuda"}
    with LLM(tiny_llama, **options) as llm:
        expected = among(llm, probes(), [])

    def in_a_group(resolved, ranks, postpone=None):
        if ranks is None:
            return startup._assemble_with_ranks(resolved, None)
        assert ranks.group._nccl is not None
        return assembly.assemble(resolved, ranks)

    monkeypatch.setattr(startup, "assemble", in_a_group)
    with LLM(tiny_llama, **options) as llm:
        assert llm.engine.runner.model.shard.gather and len(llm.engine.runner.graphs)
        assert among(llm, probes(), []) == expected


@pytest.mark.gpu
def test_ranks_are_refused_without_a_gpu_each(tiny_llama):
    with pytest.raises(StartupError, match="need a GPU each"):
        LLM(tiny_llama, device=f"cuda:{torch.cuda.device_count() - 1}", tensor_parallel_size=2)
