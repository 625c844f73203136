"""Checks a line of PyTorch code, whose one-letter names stand for sample tensors."""

import re

import pytest
import torch

import fuseline
from support import INF, NAN, check, function_of, sample


def prepare(line, dtype):
    """The line as a function, and its arguments."""
    tensors = {
        "x": sample(4, 5, 6, dtype=dtype),
        "t": sample(6, 4, 5, dtype=dtype).permute(1, 2, 0),  # Like x, with other strides.
        "c": sample(2, 5, 6, 4, dtype=dtype).permute(0, 3, 1, 2),  # Channels last.
        "m": sample(5, 6, dtype=dtype),
        "v": sample(6, dtype=dtype),
        "s": sample(dtype=dtype),
        "e": sample(0, 6, dtype=dtype),
        "q": sample(2, 4, 7, 8, dtype=dtype),
        "i": torch.tensor([3, 0, 2, 3]),
        "j": torch.randint(0, 4, (4, 5, 3)),
        "n": torch.tensor([[1.0, NAN, 3.0, NAN], [-INF] * 4, [INF, 2.0, 2.0, -INF]]),
    }
    names = sorted(set(re.findall(r"(?<![.\w\"])[a-z]\b", line)) & set(tensors))
    return function_of(line, names), [tensors[name] for name in names]


def check_line(line, dtype=torch.float32):
    function, tensors = prepare(line, dtype)
    check(function, *tensors)


def check_failure(line, message):
    """Eager, compiled code and the interpreter all refuse the line's data."""
    function, tensors = prepare(line, torch.float32)
    with pytest.raises((RuntimeError, IndexError)):
        function(*tensors)
    graph = fuseline.capture(function, tensors)
    for run in (fuseline.compile(graph), lambda *given: fuseline.interpret(graph, *given)):
        with pytest.raises(fuseline.ExecutionError, match=message):
            run(*tensors)
