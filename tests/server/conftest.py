import agents
import pytest
import released
from servers import Server

from isotoken import LLM
from isotoken.engine.config import EngineConfig


@pytest.fixture(scope="package")
def smol():
    """The default model, with default settings."""
    with Server("--device", "cpu") as server:
        yield server


@pytest.fixture(scope="package")
def small(tiny_sentencepiece, device):
    """A tiny model with a cache so small that requests get preempted."""
    capacity = "--kv-cache-tokens", 1280, "--max-num-batched-tokens", 96, "--max-num-seqs", 16
    with Server(tiny_sentencepiece, "--device", device, *capacity) as server:
        yield server


@pytest.fixture(scope="package")
def agent_server(tmp_path_factory):
    folder = released.write_model(tmp_path_factory.mktemp("agents"))
    options = {"model": folder, "device": "cpu", "chat_template": agents.TEMPLATE}
    with (
        LLM(**options, kv_cache_tokens=16384, spec_method="ngram") as llm,
        agents.serving(llm.engine, EngineConfig(**options), folder / "records.jsonl") as server,
    ):
        yield server


@pytest.fixture
def agent(agent_server):
    """A tiny model that thinks and calls tools, or says what `agent.bridge.script` holds."""
    agent_server.bridge.script = None
    agent_server.file.write_bytes(b"")
    return agent_server
