"""The caches of plans and of captures: threads, their bounds, and the log of misses."""

import random
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import fuseline
from support import assert_same, sample


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_eight_threads_with_random_shapes():
    layer = nn.Linear(16, 16).requires_grad_(False)

    def body(x):
        y = layer(x)
        return (y @ x.mT / 4).softmax(-1) @ y

    program, data = fuseline.compile(body, threads=2), sample(6, 64, 16)

    def work(seed):
        choices = random.Random(seed)
        for _ in range(250):
            x = data[: choices.randint(1, 6), : choices.randint(1, 64)].contiguous()
            assert torch.allclose(program(x), body(x), rtol=1e-4, atol=1e-5)

    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for turn in range(5):
            list(pool.map(work, range(8 * turn, 8 * turn + 8)))
            sizes.append(resident_bytes())
    assert program.stats.compilations <= 7
    assert sizes[-1] - sizes[1] < 8 << 20


def test_plans_are_evicted_while_threads_use_them():
    """Each step takes a plan, and there are more of them than a program keeps."""
    graph = fuseline.parse("""
        graph(%x : Float(*), %size : int, %step : int):
          %zero : int = prim::Constant[value=0]()
          %windows : Tensor = aten::unfold(%x, %zero, %size, %step)
          %y : Tensor = aten::neg(%windows)
          return (%y)""")
    program, x = fuseline.compile(graph), sample(200)

    def work(first):
        for step in range(first, 81, 4):
            for each in step, 1:
                assert torch.equal(program(x, 2, each), -x.unfold(0, 2, each))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert program.stats.compilations == 80
    program(x, 2, 1)
    assert program.stats.compilations == 80
    work(1), work(2), work(3), work(4)
    assert program.stats.compilations > 80


def test_the_capture_that_was_used_longest_ago_goes(recordings):
    program, x = fuseline.compile(lambda x, label: x), sample(1)
    for index in range(129):
        assert program(x, "often") is program(x, str(index)) is x
    assert len(recordings) == 130
    program(x, "often"), program(x, "128"), program(x, "0")
    assert [call.args[1] for call in recordings[130:]] == ["0"]


def test_the_log_says_what_differed(monkeypatch, capfd):
    function = fuseline.compile(lambda x, scale=1.0: x * scale if x.shape[0] < 9 else x)
    graph = fuseline.compile(
        fuseline.parse("graph(%x, %dim : int): %y = aten::softmax(%x, %dim) return (%y)")
    )
    function(sample(3)), graph(sample(2, 3), 0)
    assert "fuseline:" not in capfd.readouterr().err

    monkeypatch.setenv("FUSELINE_LOG", "1")
    for program, args, words in [
        (function, (sample(4),), "x is torch.float32[4], not torch.float32[3]"),
        (function, (sample(9),), "captured for x_0 < 9"),
        (function, (sample(9), 2.0), "scale is 2.0, not absent"),
        (graph, (sample(2, 4), 0), "%x.size(1) is 4, not 3"),
        (graph, (sample(2, 4).double(), 0), "%x is Double(2, 4), not Float(2, 3)"),
        (graph, (sample(2, 3), 1), "%dim is 1, not 0"),
    ]:
        program(*args)
        assert words in capfd.readouterr().err
    assert_same(graph(x := sample(2, 7), 0), x.softmax(0))
    assert capfd.readouterr().err == ""
