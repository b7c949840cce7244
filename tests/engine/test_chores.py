"""What a server leaves for after its start: most CUDA graphs, captured when idle or when needed."""

import socket
import threading
from collections import Counter
from contextlib import nullcontext, suppress
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
import torch
from traffic import among, probes

from isotoken import LLM, SamplingParams
from isotoken.engine import llm as llm_module
from isotoken.engine.run import graphs
from isotoken.engine.run.runner import Capacity, Runner
from isotoken.engine.schedule.padding import Ladder
from isotoken.engine.start import assembly
from isotoken.engine.start.startup import start_engine
from isotoken.server.bridge import channel, worker


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, device="cpu") as llm:
        yield llm


@pytest.fixture
def captured(monkeypatch):
    """The calls that are captured, with no GPU: each as its function's name and arguments."""
    calls = []

    def capture_graph(call, pool):
        calls.append((call.func.__name__, *call.args))
        return Mock()

    for name in "graph_pool_handle", "Stream", "synchronize", "current_blas_handle":
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(graphs, "capture_graph", capture_graph)
    return calls


@pytest.fixture
def padded(llm):
    engine = llm.engine
    capacity = Capacity(sequences=8, tokens=256, length=256)
    return Runner(engine.runner.model, engine.intake.vocabulary, capacity, Ladder(256))


def test_the_largest_of_each_kind_is_captured_at_once_and_every_other_once_later(padded, captured):
    calls = padded.graph_calls()
    every = [(call.func.__name__, *call.args) for _, call in calls]
    chores = []
    assembly.capture(Mock(), padded, chores.append)
    kinds = {(name, *variant) for name, _, *variant in every}
    assert captured[0] == every[0] and len(captured) == len(kinds) < len(every)
    for name, size, *variant in captured:
        assert size == max(n for other, n, *its in every if (other, its) == (name, variant))
    padded.graphs.run(*calls[-1])  # a step needs it before its turn
    assert captured[-1] == every[-1]
    for chore in chores:
        chore()
    assert Counter(captured) == Counter(every) and len(padded.graphs) == len(every)


def test_nothing_is_captured_while_asleep(padded, captured):
    chores = []
    assembly.capture(Mock(), padded, chores.append)
    padded.graphs.clear()
    for chore in chores:
        chore()
    assert chores and len(padded.graphs) == 0


def test_the_loop_does_its_chores_only_when_it_is_idle(llm, monkeypatch):
    engine = llm.engine
    events = []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda hold: events.append("step") or step(hold=hold))
    finished = threading.Event()
    chores = [*[lambda: events.append("chore")] * 6, finished.set]
    params = SamplingParams(seed=3, max_tokens=3, ignore_eos=True)
    inbox = SimpleQueue()
    inbox.put(channel.Submit(engine.intake.requests([[5, 6]], params.per_prompt(1))))
    ours, theirs = socket.socketpair()

    def work():
        engine.runner.activate()
        with theirs, suppress(OSError):
            worker._Loop(engine, theirs, chores).run(inbox)

    loop = threading.Thread(target=work, daemon=True)
    with ours:
        loop.start()
        assert finished.wait(60)
    inbox.put(channel.Delivered())  # its next report finds the socket closed
    loop.join(60)
    assert events == ["step"] * 3 + ["chore"] * 6


@pytest.mark.gpu
def test_graphs_that_come_late_give_the_same_bits(tiny_llama, monkeypatch):
    options = {"device": "cuda", "kv_cache_tokens": 8192, "max_num_batched_tokens": 512}
    with LLM(tiny_llama, **options) as llm:
        expected = among(llm, probes(), [])
        count = len(llm.engine.runner.graphs)
    chores = []
    monkeypatch.setattr(
        llm_module, "start_engine", lambda config: start_engine(config, postpone=chores.append)
    )
    with LLM(tiny_llama, **options) as llm:
        chores.remove(llm.engine.intake.grammars.prepare)  # the one that captures no graph
        assert len(llm.engine.runner.graphs) == count - len(chores) < len(chores)
        assert among(llm, probes(), []) == expected
        while chores:
            chores.pop(0)()
        assert len(llm.engine.runner.graphs) == count
        llm.engine.reset_prefix_cache()
        assert among(llm, probes(), []) == expected
