"""A damaged kernel cache costs one compilation. Each test has its own cache directory."""

import errno
import sys
from typing import NamedTuple

import numba
import pytest

from edge_runtime.core.jit import compile_allocating_kernel, compile_kernel
from tests.support.file_damage import CORRUPTION_FUNCTIONS, zero_middle


def add_one(value):
    return value + 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def count_cache_hits(decorator, value=2):
    """Call a new dispatcher, as a new process would."""
    dispatcher = decorator(add_one)
    assert dispatcher(value) == value + 1
    return dispatcher.stats.cache_hits.total()


@pytest.mark.slow
@pytest.mark.parametrize("decorator", [compile_kernel, compile_allocating_kernel])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [*CORRUPTION_FUNCTIONS, zero_middle])
def test_corrupt_file_is_recompiled_and_replaced(cache_directory, decorator, suffix, damage):
    assert count_cache_hits(decorator) == 0
    (path,) = cache_directory.rglob(f"*.{suffix}")
    damage(path)
    assert [count_cache_hits(decorator), count_cache_hits(decorator)] == [0, 1]


def test_data_file_of_other_signature_is_not_loaded(cache_directory):
    count_cache_hits(compile_kernel, 2)
    count_cache_hits(compile_kernel, 2.5)
    integer_path, float_path = sorted(cache_directory.rglob("*.nbc"))
    float_path.write_bytes(integer_path.read_bytes())
    assert [count_cache_hits(compile_kernel, 2.5), count_cache_hits(compile_kernel, 2.5)] == [0, 1]


def test_kernel_runs_when_cache_disk_is_full(cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.replace", raise_disk_full)
    assert count_cache_hits(compile_kernel) == 0
    assert not list(cache_directory.rglob("*.nb*"))


class Pair(NamedTuple):
    first: int
    second: int


def get_first(pair):
    return pair[0]


def test_index_that_names_a_removed_class_is_replaced(cache_directory, monkeypatch):
    assert compile_kernel(get_first)(Pair(1, 2)) == 1
    monkeypatch.delattr(sys.modules[__name__], "Pair")
    assert compile_kernel(get_first)((3, 4)) == 3
