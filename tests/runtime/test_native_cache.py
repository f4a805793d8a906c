"""The cache of machine code cannot hurt."""

import concurrent.futures
import os
import stat

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsleep._runtime.codegen import cache, programs, toolchain
from jaxsleep._runtime.codegen.call import Job, WorldGroups, run
from support.programs import python

pytestmark = pytest.mark.xdist_group("native cache")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSLEEP_CACHE_DIR", str(tmp_path / "cache"))


def test_entry_comes_back_and_is_private():
    cache.write("key", b"code")
    assert cache.read("key") == b"code" and cache.read("other") is None
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder(), *cache.folder().iterdir())] == [0o700, 0o600]


def link_to_a_copy(path):
    path.symlink_to(path.rename(path.with_name("copy")))


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "one byte changed": lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"cone")),
    "that of another key": lambda path: path.with_name("other.code").replace(path),
    "writable by others": lambda path: path.chmod(0o666),
    "a link": link_to_a_copy,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_or_foreign_entry_is_missing_until_it_is_written_again(damage):
    for key in ("key", "other"):
        cache.write(key, b"code")
    DAMAGE[damage](cache.folder() / "key.code")
    assert cache.read("key") is None
    cache.write("key", b"code")
    assert cache.read("key") == b"code"


def test_folder_of_another_user_or_open_to_others_is_not_used(monkeypatch):
    cache.write("key", b"code")
    (folder := cache.folder()).chmod(0o777)
    assert cache.read("key") is None
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda own=os.geteuid(): own + 1)  # noqa: B008
    folder.rename(cache.folder())
    cache.write("new", b"code")
    assert cache.read("key") is None and [path.name for path in cache.folder().iterdir()] == ["key.code"]


def test_entries_that_were_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate("abcde"):
        cache.write(key, bytes(1000))
        os.utime(cache.folder() / f"{key}.code", (0, 1000 - age))
    (notes := cache.folder() / "notes.txt").write_bytes(bytes(5000))
    assert cache.read("e")
    cache.trim()
    assert [key for key in "abcde" if cache.read(key)] == ["a", "b", "e"] and notes.exists()


def doubled(name):
    job = Job(lambda x: [2 * x], name, "", [(programs.WORLDS,)], WorldGroups(4), 1)
    return jax.jit(lambda x: run(job, [x])[0])(jnp.arange(9.0)).tolist() == (2 * np.arange(9)).tolist()


def test_without_a_place_to_write_it_just_compiles(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("No folder can be made in here, even by root.")
    monkeypatch.setenv("JAXSLEEP_CACHE_DIR", str(tmp_path / "home" / "cache"))
    assert doubled(str(tmp_path))


@pytest.mark.slow
def test_processes_that_fill_it_at_once_and_one_that_finds_it_damaged_all_run():
    def process(_=None):
        return python("-c", "import test_native_cache as t; print(t.doubled('shared'))", cwd=os.path.dirname(__file__))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        assert list(threads.map(process, range(3))) == ["True\n"] * 3
    entries = {path: path.stat().st_size for path in cache.folder().iterdir()}
    for path in entries:
        path.write_bytes(path.read_bytes()[:32] + bytes(entries[path] - 32))
    assert doubled("shared") and all(cache.read(path.stem) for path in entries)


def test_key_depends_on_every_feature_of_the_processor_and_on_the_source(monkeypatch):
    def is_compiled():
        before = len(programs._loaded)
        return doubled("keyed") and len(programs._loaded) > before

    assert is_compiled() and not is_compiled()
    monkeypatch.setattr(programs, "_SOURCE", "another release")
    assert is_compiled()
    own = toolchain.processor()
    monkeypatch.setattr(toolchain, "processor", lambda: own._replace(features=own.features.rpartition(",")[0]))
    assert is_compiled()
