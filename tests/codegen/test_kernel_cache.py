"""The kernel cache, and compiling on several threads."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fuseline
from support import COMMAND, ROOT, command, run_python

EXAMPLE = ROOT / "examples/attention_block.ir"
SCALE = "graph(%x): %k = prim::Constant[value={}]() %y = aten::mul(%x, %k) return (%y)"
LONG_AGO = (1e9, 1e9)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "deep/cache"))
    return tmp_path / "deep/cache"


def kernels(folder):
    """Each file's inode, which changes when it is written again."""
    return {path: path.stat().st_ino for path in sorted(folder.glob("*.kernel"))}


def run(*options):
    assert "passed" in command("run", EXAMPLE, "--check", *options)


def scale(factor):
    """Compiles a kernel that no other factor has."""
    result = fuseline.compile(fuseline.parse(SCALE.format(factor)))(np.ones(3))
    assert result.tolist() == [factor] * 3


def age(paths):
    for path in paths:
        os.utime(path, LONG_AGO)


def untouched(paths):
    return [path for path in paths if path.stat().st_mtime == LONG_AGO[1]]


def test_a_later_process_compiles_nothing(folder):
    run()
    first = kernels(folder)
    assert len(first) > 2
    assert folder.stat().st_mode & 0o777 == 0o700
    age(first)
    run()
    assert kernels(folder) == first
    assert not untouched(first)


def test_a_process_compiles_equal_kernels_once(folder):
    scale(2)
    shutil.rmtree(folder)
    scale(2)
    assert not kernels(folder)
    scale(3)
    assert len(kernels(folder)) == 1


def test_the_key_tells_instruction_sets_apart(folder, monkeypatch):
    counts = []
    for isa in ("avx512", "avx2", "neon"):
        monkeypatch.setenv("FUSELINE_ISA", isa)
        run()
        counts.append(len(kernels(folder)))
    assert counts[0] < counts[1] < counts[2]


def test_the_key_tells_builds_apart(folder, tmp_path):
    run()
    first = kernels(folder)
    binary = bytearray(Path(COMMAND).read_bytes())
    binary[re.search(rb"\x03\0\0\0GNU\0", binary).end()] ^= 1
    rebuilt = shutil.copy(COMMAND, tmp_path)
    Path(rebuilt).write_bytes(binary)
    subprocess.run([rebuilt, "run", EXAMPLE], check=True, capture_output=True)
    assert len(kernels(folder)) == 2 * len(first)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "flipped", "swapped"],
)
def test_damaged_files_are_rebuilt(folder, damage):
    run()
    whole = {path: path.read_bytes() for path in kernels(folder)}
    contents = list(whole.values())
    for index, path in enumerate(whole):
        path.write_bytes(damage(contents[index], contents[index - 1]))
    run()
    assert {path: path.read_bytes() for path in kernels(folder)} == whole


def test_the_least_recently_used_make_way(folder, monkeypatch):
    run()
    used = kernels(folder)
    age(used)
    stale = [folder / f"{number:032x}.kernel" for number in range(8)]
    stale.append(folder / f"{0:032x}.kernel.1f.partial")
    foreign = [folder / "notes.kernel", folder / f"{0:032x}.bin"]
    for path in stale + foreign:
        path.write_bytes(bytes(200_000))
        os.utime(path, (1.1e9, 1.1e9))
    run()

    monkeypatch.setenv("FUSELINE_CACHE_MB", "1")
    (folder / "kernels.tally").unlink()
    scale(2)
    assert all(path.exists() for path in [*used, *foreign])
    assert sum(path.exists() for path in stale) == 3


def test_the_folder_stays_within_its_bound(folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "1")
    counts = []
    for factor in range(2, 300):
        scale(factor)
        counts.append(len(os.listdir(folder)) - 1)
    assert max(counts) <= 256  # Each takes a block of 4 KiB.
    assert min(counts[200:]) == 192


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")
    run()
    assert not folder.parent.exists()
    monkeypatch.setenv("FUSELINE_CACHE_MB", "lots")
    assert "FUSELINE_CACHE_MB must be a whole number" in command("run", EXAMPLE, status=1)


@pytest.mark.parametrize(
    ("xdg", "place"), [("{}/xdg", "xdg"), ("", ".cache"), ("relative", ".cache")]
)
def test_the_default_folder(tmp_path, monkeypatch, xdg, place):
    monkeypatch.delenv("FUSELINE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(tmp_path))
    scale(2)
    assert os.listdir(tmp_path) == [place]
    assert kernels(tmp_path / place / "fuseline")


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.parent.write_text("a file")
    run()


def test_a_full_disk_is_no_error(folder):
    limited = ["bash", "-c", 'trap "" XFSZ; ulimit -f 0; exec "$@"', "-"]
    subprocess.run([*limited, COMMAND, "run", EXAMPLE, "--check"], check=True, capture_output=True)
    assert not os.listdir(folder)


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_ignored(folder, mode):
    run()
    first = kernels(folder)
    age(first)
    folder.chmod(mode)
    run()
    scale(2)
    assert untouched(kernels(folder)) == list(first) == list(kernels(folder))


def test_a_file_that_others_can_write_is_replaced(folder):
    run()
    for path in kernels(folder):
        path.chmod(0o666)
    run()
    assert {path.stat().st_mode & 0o022 for path in kernels(folder)} == {0}


def test_processes_and_threads_share_a_folder(folder):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda threads: run("--threads", threads), [2] * 6))
        list(pool.map(scale, [2, 3, 4] * 8))
    assert {path.suffix for path in folder.iterdir()} == {".kernel", ".tally"}


def test_code_does_not_depend_on_what_a_thread_compiled_before(tmp_path, monkeypatch):
    def compile_in_order(factors):
        monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / str(factors)))
        for factor in factors:
            scale(factor)
        return {path.name: path.read_bytes() for path in kernels(tmp_path / str(factors))}

    assert compile_in_order([2, 3, 4]) == compile_in_order([4, 2, 3])


def test_compiling_keeps_to_the_thread_count():
    code = """
import os, numpy, fuseline
graph = fuseline.parse("graph(%x): %y = aten::mm(%x, %x) %z = aten::mm(%y, %x) return (%z)")
before = len(os.listdir("/proc/self/task"))
for threads in (1, 2):
    fuseline.compile(graph, (numpy.ones((4, 4)),), threads=threads)
    print(len(os.listdir("/proc/self/task")) - before)
"""
    assert run_python(code).split() == ["0", "1"]


def test_a_child_compiles_after_a_fork_during_a_compilation(folder):
    code = f"""
import itertools, os, signal, threading, numpy, fuseline
def scale(factor):
    return fuseline.compile(fuseline.parse({SCALE!r}.format(factor)))(numpy.ones(3))[0] == factor
scale(2)
done = threading.Event()
def keep_compiling():
    for factor in itertools.takewhile(lambda _: not done.is_set(), itertools.count(100)):
        scale(factor)
thread = threading.Thread(target=keep_compiling)
thread.start()
for factor in range(3, 23):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if scale(factor) else 1)
    print(os.waitpid(child, 0)[1])
done.set()
"""
    assert run_python(code).split() == ["0"] * 20
