import os

import models
import pytest
import torch
from hypothesis import settings

os.environ.setdefault("NUMBA_NUM_THREADS", "16")  # some tests import Numba before any engine starts
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return models.write_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return models.write_tiny(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="session")
def tiny_sentencepiece(tmp_path_factory):
    folder = models.write_tiny(tmp_path_factory.mktemp("sentencepiece"), "llama")
    models.sentencepiece_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", params=["llama", "qwen3"])
def tiny(request):
    return request.getfixturevalue(f"tiny_{request.param}")
