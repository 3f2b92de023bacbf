import errno

import numba
import pytest
from numba.core import caching

from slabwise.kernels.jit import compile_kernel


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def doubling():
    def double(x):
        return 2 * x

    return compile_kernel(double, (numba.int64,))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_an_emptied_cache_file_is_written_anew(cache, suffix):
    doubling()
    (file,) = cache.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert doubling()(4) == 8
    assert doubling().stats.cache_hits


def test_a_full_cache_is_done_without(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", full)
    assert doubling()(4) == 8
    assert not list(cache.rglob("*.nb?"))
