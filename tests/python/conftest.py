import pytest
import torch

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["host", "avx2"])
def each_isa(request, monkeypatch):
    """Runs a test for this processor, and for AVX2 too where that differs."""
    if request.param == "avx2":
        if torch.backends.cpu.get_cpu_capability() != "AVX512":
            pytest.skip("the host's own instruction set is not wider than AVX2")
        monkeypatch.setenv("FUSELINE_ISA", "avx2")
