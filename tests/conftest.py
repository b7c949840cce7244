import functools
import gc
import os
from pathlib import Path

import models
import pytest
import torch
from hypothesis import settings

os.environ.setdefault("NUMBA_NUM_THREADS", "16")  # some tests import Numba before any engine starts
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    meaning = "run all of the central test on every family, not only its combined disturbances"
    parser.addoption("--every-family", action="store_true", help=meaning)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    # The longest file goes first, and keeps one worker busy while the other fills Numba's cache.
    items.sort(key=lambda item: item.path.name != "test_triton_without_a_gpu.py")
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)
            if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # closing an engine collects garbage, which would walk every imported module


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """Gives the folder of a family's tiny checkpoint."""
    return functools.cache(lambda name: models.write_tiny(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_llama(tiny_of):
    return tiny_of("llama")


@pytest.fixture(scope="session")
def tiny_qwen3(tiny_of):
    return tiny_of("qwen3")


@pytest.fixture(scope="session")
def tiny_sentencepiece(tmp_path_factory):
    folder = models.write_tiny(tmp_path_factory.mktemp("sentencepiece"), "llama")
    models.sentencepiece_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", params=["llama", "qwen3"])
def tiny(request):
    return request.getfixturevalue(f"tiny_{request.param}")


@pytest.fixture(scope="session")
def cut_smollm2(tmp_path_factory):
    given = os.environ.get("ISOTOKEN_TEST_CUT_MODEL")
    return Path(given or models.write_cut_smollm2(tmp_path_factory.mktemp("smollm2")))
