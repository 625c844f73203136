import gc

import pytest
import torch

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that PyTorch has imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """PyTorch 2.16 has no `torch.jit.script` and its kin. A test that asks for one is skipped."""
    try:
        return (yield)
    except AttributeError as error:
        if error.obj is torch.jit:
            pytest.skip(f"this PyTorch has no torch.jit.{error.name}")
        raise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    from fuseline._dynamo.traced import Traced

    def compile(source, **arguments):
        return torch.compile(source, backend="fuseline", **arguments)

    def keeping(self, *arguments, make=Traced._program):
        compile.programs.append(make(self, *arguments))
        return compile.programs[-1]

    compile.programs = []
    monkeypatch.setattr(Traced, "_program", keeping)
    torch.compiler.reset()
    return compile


@pytest.fixture
def recordings(monkeypatch):
    """The calls for which Python code has been run, once for each time."""
    from fuseline._capture.recorded_call import RecordedCall

    def noting(self, sizes, run=RecordedCall.run):
        calls.append(self.call)
        run(self, sizes)

    calls = []
    monkeypatch.setattr(RecordedCall, "run", noting)
    return calls
