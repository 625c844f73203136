import gc

import pytest
import torch

from fuseline._capture import recorded_call
from fuseline._capture.changes import time_of_other_threads

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that PyTorch has imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """PyTorch 2.16 has no `torch.jit.script` and the like. A test that asks for one is skipped."""
    try:
        return (yield)
    except AttributeError as error:
        if error.obj is torch.jit:
            pytest.skip(f"this PyTorch has no torch.jit.{error.name}")
        raise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_earlier_threads(monkeypatch):
    """A capture does not undo what another thread may have done. The threads of the test runner,
    and those that earlier tests have left, wake at any time and must not count as such."""
    earlier = time_of_other_threads().keys()

    def time_of_later_threads():
        return {key: time for key, time in time_of_other_threads().items() if key not in earlier}

    monkeypatch.setattr(recorded_call, "time_of_other_threads", time_of_later_threads)


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELINE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.delenv("FUSELINE_CACHE_MB", raising=False)
        yield


@pytest.fixture(params=["avx512", "avx2", "neon"])
def each_isa(request, monkeypatch):
    """Runs a test with the schedules of each instruction set, whatever this processor has."""
    monkeypatch.setenv("FUSELINE_ISA", request.param)


@pytest.fixture
def dynamo(monkeypatch):
    """`torch.compile` with this backend and no earlier graphs. `.programs` are those it makes."""
    from fuseline._dynamo.traced import TracedGraph

    def compile(source, **arguments):
        return torch.compile(source, backend="fuseline", **arguments)

    def keeping(self, *arguments, make=TracedGraph._program):
        compile.programs.append(make(self, *arguments))
        return compile.programs[-1]

    compile.programs = []
    monkeypatch.setattr(TracedGraph, "_program", keeping)
    torch.compiler.reset()
    return compile


@pytest.fixture
def recordings(monkeypatch):
    """The calls for which Python code has been run, once for each time."""

    def noting(self, sizes, run=recorded_call.RecordedCall.run):
        calls.append(self.call)
        run(self, sizes)

    calls = []
    monkeypatch.setattr(recorded_call.RecordedCall, "run", noting)
    return calls
