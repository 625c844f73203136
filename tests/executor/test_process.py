"""Fuseline inside a real process: forks, signals, exits, small stacks and limits on processors."""

import os
import signal
import subprocess
import textwrap
import threading

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from support import assert_same_values, run_python, sample

needs_two = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")

SQUARE = "graph(%x : Tensor):\n %y : Tensor = aten::mm(%x, %x)\n return (%y)"

COUNTER = """graph(%x : Tensor):
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %calls : int = prim::GetState[name="calls"](%zero)
  %next : int = aten::add(%calls, %one)
  %y : Tensor = aten::mm(%x, %x)
  = prim::SetState[name="calls"](%next)
  return (%y)"""


def run(code, **variables):
    """Runs `code` in a new process, without PyTorch."""
    prelude = "import os, signal, threading, time, numpy as np, fuseline\n"
    prelude += f"SQUARE, COUNTER = fuseline.parse({SQUARE!r}), fuseline.parse({COUNTER!r})\n"
    return run_python(prelude + textwrap.dedent(code), **variables).split()


def test_processes_and_their_children_draw_their_own_numbers():
    code = """
        text = "graph(%x : Float(1)):\\n %y : Tensor = aten::rand_like(%x)\\n return (%y)"
        draw = lambda program=fuseline.compile(fuseline.parse(text)): program(np.zeros(1, "f"))[0]
        print(draw(), flush=True)
        for _ in range(2):
            if not os.fork():
                print(draw(), flush=True)
                os._exit(0)
            os.wait()
        print(draw())
    """
    assert len({*run(code), *run(code)}) == 8


@pytest.mark.parametrize(
    "work",
    [
        "program(x)",
        "counter(x)",
        "fuseline.interpret(SQUARE, x[:20, :20])",
        "fuseline.compile(SQUARE, (x,))",
    ],
)
def test_fork_and_exit_beside_threads_at_work(work):
    code = f"""
        program, counter = fuseline.compile(SQUARE), fuseline.compile(COUNTER)
        x = np.ones((200, 200), "f")
        def serve():
            while True:
                {work}
        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        for _ in range(12):
            time.sleep(0.003)
            if not os.fork():
                signal.alarm(30)
                {work}
                os._exit(int(program(x[:9, :9])[0, 0] != 9))
            print(os.wait()[1])
    """
    assert run(code, FUSELINE_CACHE_MB="0") == ["0"] * 12


def chain(count):
    """A graph of `count` products, each with a kernel of its own."""
    lines = ["graph(%v0 : Tensor):"]
    for i in range(count):
        lines += [
            f"%c{i} : float = prim::Constant[value={i}.5]()",
            f"%a{i} : Tensor = aten::mul(%v{i}, %c{i})",
            f"%v{i + 1} : Tensor = aten::mm(%a{i}, %v0)",
        ]
    return [*lines, f"%done : Tensor = aten::copy_(%v0, %v{count})", "return (%done)"]


def interrupt(action):
    """Presses Ctrl-C after a little processor time, which must end `action`."""
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            action()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def test_ctrl_c_ends_a_call_before_its_last_kernel():
    x = np.ones((4096, 4096), "f")
    program = fuseline.compile(fuseline.parse("\n".join(chain(8))), (x,), threads=1)
    interrupt(lambda: program(x))
    assert x[0, 0] == 1


def test_ctrl_c_ends_a_compilation(monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")
    program = fuseline.compile(fuseline.parse("\n".join(chain(2000))))
    interrupt(lambda: program(np.ones((64, 64), "f")))
    assert program.stats.compilations == 0


def test_a_thread_with_a_small_stack_compiles_and_runs():
    layer, x, results = nn.Conv2d(128, 128, 3, padding=1), sample(1, 128, 56, 56), []
    program = fuseline.compile(fuseline.capture(layer, (x,)))
    before = threading.stack_size(64 << 10)
    thread = threading.Thread(target=lambda: results.append(program(x)))
    thread.start()
    threading.stack_size(before)
    thread.join()
    with torch.no_grad():
        assert_same_values(results[0], layer(x))


def workers_and_processors(first="", **variables):
    code = f"""
        {first}
        fuseline.compile(SQUARE)(np.ones((512, 512), "f"))
        time.sleep(0.5)  # A worker narrows its mask while it moves, until it has gone to sleep.
        tasks = map(int, os.listdir("/proc/self/task"))
        name = lambda task: open(f"/proc/self/task/{{task}}/comm").read()
        workers = [task for task in tasks if name(task) == "fuseline\\n"]
        print(len(workers), len(set().union(*map(os.sched_getaffinity, workers))))
    """
    return [*map(int, run(code, **variables))]


@needs_two
def test_a_thread_that_openmp_has_bound_does_not_confine_the_workers():
    assert workers_and_processors("import torch", OMP_PROC_BIND="close")[1] >= 2


MOCK_SYSTEM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

FILE* fopen(const char* path, const char* mode) {
  char moved[8192];
  if (!strncmp(path, "/sys/fs/cgroup", 14) || !strcmp(path, "/proc/self/cgroup")) {
    snprintf(moved, sizeof moved, "%s%s", getenv("MOCK_ROOT"), path);
    path = moved;
  }
  return ((FILE* (*)(const char*, const char*))dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

// A system with room for 2048 processors refuses the usual size of a mask.
int sched_getaffinity(pid_t pid, size_t bytes, cpu_set_t* set) {
  if (bytes < 2048 / 8) return errno = EINVAL, -1;
  return ((int (*)(pid_t, size_t, cpu_set_t*))dlsym(RTLD_NEXT, "sched_getaffinity"))(
      pid, bytes, set);
}
"""
ONE = {"cpu.cfs_quota_us": "100000", "cpu.cfs_period_us": "100000", "cpu.max": "100000 100000"}


@needs_two
@pytest.mark.parametrize(
    ("groups", "limited", "has_workers"),
    [
        ("2:cpuset:/\n1:cpu,cpuacct:/a/b\n0::/", "cpu/a/b", False),
        ("1:cpuacct,cpu:/a/b", "cpuacct,cpu/a", False),
        ("1:cpu,cpuacct:/docker/a", "cpu", False),
        ("0::/a/b", "a", False),
        ("0::/", ".", False),
        ("2:cpuset:/other\n1:cpu:/a\n0::/a", "cpu/other", True),
    ],
)
def test_a_quota_of_one_processor_starts_no_worker(tmp_path, groups, limited, has_workers):
    files = {f"sys/fs/cgroup/{limited}/{name}": text for name, text in ONE.items()}
    for path, text in {**files, "proc/self/cgroup": groups, "mock.c": MOCK_SYSTEM}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    subprocess.run(["cc", "-shared", "-fPIC", "mock.c", "-o", "mock.so"], cwd=tmp_path, check=True)
    mocked = {"LD_PRELOAD": str(tmp_path / "mock.so"), "MOCK_ROOT": str(tmp_path)}
    assert (workers_and_processors(**mocked)[0] > 0) == has_workers
