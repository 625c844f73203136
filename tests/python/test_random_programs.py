"""Seeded random programs, which mix what the other tests take one at a time.

For a long sweep: FUSELINE_PROGRAMS=5000 pytest tests/python/test_random_programs.py
"""

import os
import random

import pytest
import torch

import fuseline

SIZES = [1, 2, 3, 4, 5, 8, 12, 16, 17, 33, 70]
aten = torch.ops.aten


class Writer:
    """Builds a graph while it runs each operator in eager PyTorch."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.graph = fuseline.Graph()
        self.values = {}
        self.tensors = []
        self.inputs = []

    def remember(self, tensor, value):
        self.values[id(tensor)] = value
        self.tensors.append(tensor)
        return tensor

    def new(self, sizes):
        order = self.random.sample(range(len(sizes)), len(sizes))
        tensor = torch.randn([sizes[dim] for dim in order], dtype=torch.float64)
        tensor = tensor.permute([order.index(dim) for dim in range(len(sizes))])
        if self.random.random() < 0.6:
            tensor = tensor.contiguous()
        if self.random.random() < 0.25 and self.inputs:
            return self.remember(tensor, self.graph.constant(tensor))
        self.inputs.append(tensor)
        open_sizes = ", ".join("*" * len(sizes))
        declared = f"Double({open_sizes})" if self.random.random() < 0.2 else "Tensor"
        return self.remember(tensor, self.graph.add_input("x", declared))

    def value(self, argument):
        if isinstance(argument, torch.Tensor):
            return self.values[id(argument)]
        if isinstance(argument, list) and argument and isinstance(argument[0], torch.Tensor):
            items = [self.value(item) for item in argument]
            return self.graph.insert("prim::ListConstruct", items, ["Tensor[]"]).outputs[0]
        return self.graph.constant(argument)

    def call(self, name, *arguments):
        node = self.graph.insert(f"aten::{name}", [self.value(item) for item in arguments])
        return self.remember(getattr(aten, name)(*arguments).detach(), node.outputs[0])

    def partner(self, sizes):
        known = [tensor for tensor in self.tensors if list(tensor.shape) == sizes]
        return (
            self.random.choice(known) if known and self.random.random() < 0.8 else self.new(sizes)
        )

    def step(self):
        pick, call = self.random.choice, self.call
        x = pick([tensor for tensor in self.tensors[-4:] if tensor.dtype == torch.float64])
        sizes = list(x.shape)
        if not sizes or x.numel() > 40_000 or len(sizes) > 4:
            return call("add", call("mean", x), self.new([pick(SIZES), pick(SIZES)]))
        dim = self.random.randrange(len(sizes))
        size = sizes[dim]
        start = self.random.randrange(size)
        factor = pick([f for f in range(1, size + 1) if size % f == 0])
        dims = sorted(self.random.sample(range(len(sizes)), self.random.randint(1, len(sizes))))

        def resized(size):
            return [*sizes[:dim], size, *sizes[dim + 1 :]]

        return pick(
            [
                lambda: call(pick(["tanh", "neg", "sin", "relu", "sigmoid", "contiguous"]), x),
                lambda: call(pick(["add", "mul", "maximum"]), x, self.partner(sizes)),
                lambda: call(pick(["add", "mul"]), self.partner(resized(1)), x),
                lambda: call("sub", x, call("mean", x, dims, True)),
                lambda: call(pick(["sum", "amax", "mean"]), x, dims, pick([False, True])),
                lambda: call(pick(["softmax", "log_softmax"]), x, dim),
                lambda: call("layer_norm", x, sizes[dim:], None, None, 0.1),
                lambda: call("transpose", x, dim, pick(dims)),
                lambda: call("slice", x, dim, start, start + pick(SIZES), pick([1, 1, 2, 3])),
                lambda: call("select", x, dim, start),
                lambda: call("reshape", x, [*sizes[:dim], factor, -1, *sizes[dim + 1 :]]),
                lambda: call("flatten", x, dims[0], dims[-1]),
                lambda: call(
                    "expand",
                    call("unsqueeze", x, dim),
                    [*sizes[:dim], pick(SIZES[:6]), *sizes[dim:]],
                ),
                lambda: call("unfold", x, dim, min(size, 3), pick([1, 2])),
                lambda: call("flip", x, dims),
                lambda: call("roll", x, [start], [dim]),
                lambda: call(
                    "cat", [x, self.partner(resized(pick(SIZES))), x][: pick([2, 3])], dim
                ),
                lambda: call("stack", [x, self.partner(sizes)], pick([dim, -1])),
                lambda: call("constant_pad_nd", x, [pick([0, 1, 2]), pick([0, 3])]),
                lambda: call("matmul", x, self.partner([sizes[-1], pick(SIZES)])),
                lambda: call("matmul", x, self.partner([*sizes[:-2], sizes[-1], pick(SIZES)])),
                lambda: call("gather", x, dim, call("argmax", self.new(sizes), dim, True)),
            ]
        )()


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSELINE_PROGRAMS", 150))))
def test_matches_eager(seed, each_isa):
    writer = Writer(seed)
    writer.new([writer.random.choice(SIZES) for _ in range(writer.random.randint(1, 3))])
    results = [writer.step() for _ in range(writer.random.randint(2, 12))]
    want = [results[-1], *(result for result in results[:-1] if writer.random.random() < 0.15)]
    for tensor in want:
        writer.graph.add_output(writer.value(tensor))

    graph = fuseline.parse(str(writer.graph))
    assert str(graph) == str(writer.graph)
    got = fuseline.compile(writer.graph)(*writer.inputs)
    for ours, theirs in zip(got if len(want) > 1 else [got], want, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=1e-8, atol=1e-8, msg=lambda text: f"{text}\n{graph}"
        )
        assert ours.squeeze().stride() == theirs.squeeze().stride(), graph
