import pytest
import torch

import fuseline
import traps


@pytest.mark.parametrize("name", traps.TRAPS)
def test_direct_call(name):
    traps.check(name, lambda function: fuseline.compile(function, strict=True))


@pytest.mark.filterwarnings("error:Fuseline")
@pytest.mark.parametrize("name", traps.TRAPS)
def test_through_torch_compile(name):
    torch.compiler.reset()
    traps.check(name, lambda function: torch.compile(function, backend="fuseline"))
