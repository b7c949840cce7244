"""The cache of compiled CPU kernels is only ever a saving."""

import pytest

from isotoken.kernels.cpu import jit


def doubled(x):
    return 2 * x


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTOKEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "_folder", jit._folder.__wrapped__)
    return tmp_path / "cache"


def hits():
    kernel = jit.kernel(doubled)
    assert kernel(21) == 42
    return kernel.stats.cache_hits.total()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_an_empty_or_cut_off_file_is_compiled_again(folder, suffix, share):
    assert hits() == 0
    [file] = folder.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    assert [hits(), hits()] == [0, 1]


def test_a_folder_that_cannot_be_written_is_named_and_done_without(folder, caplog):
    folder.touch()
    assert [hits(), hits()] == [0, 0]
    assert str(folder) in caplog.text
