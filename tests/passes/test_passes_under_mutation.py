"""The passes keep the interpreter's results on random programs with views, writes and blocks."""

import os
import random

import pytest
import torch

import fuseline
from support import sharing

PROGRAMS = int(os.environ.get("FUSELINE_PROGRAMS", "400"))


class Writer:
    """Writes a program on 2 by 2 tensors. It often repeats a call, to tempt CSE."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.count = 0

    def define(self, call, type="Tensor"):
        self.count += 1
        self.lines.append(f"%v{self.count} : {type} = {call}")
        return f"%v{self.count}"

    def call(self, tensors, lists):
        a, b = self.random.choices(tensors, k=2)
        items = self.random.choice(lists)
        reads = [f"sin({a})", f"clone({a})", f"sub({a}, {b})", "ones(%sizes)", f"join {items}"]
        views = [f"t({a})", f"contiguous({a})", f"__getitem__({items}, %last)"]
        views.append(f"__getitem__({items}, %index)")
        return self.random.choice(reads + views)

    def emit(self, call):
        if not call.startswith("join"):
            return self.define(f"aten::{call}")
        joined = self.define(f"aten::cat({call.split()[1]}, %zero)")
        moved = self.define(f"aten::cos({joined})")
        return self.define(f"aten::narrow({moved}, %zero, %minus_two, %two)")

    def nested(self, tensors, lists, calls, depth):
        start = len(self.lines)
        self.count += 1
        result = f"%v{self.count}"
        if self.random.random() < 0.5:
            self.lines.append(f"{result} : Tensor = prim::If(%flag)")
            for index in range(2):
                self.lines.append(f"block{index}():")
                self.lines.append(f"-> ({self.block(tensors, lists, calls, depth + 1)[0][-1]})")
        else:
            first = self.random.choice(tensors)
            self.lines.append(f"{result} : Tensor = prim::Loop(%two, %true, {first})")
            self.lines.append(f"block0(%iteration{start} : int, %carried{start} : Tensor):")
            inner, _ = self.block([*tensors, f"%carried{start}"], lists, calls, depth + 1)
            self.lines.append(f"-> (%true, {self.random.choice(inner)})")
        return result

    def block(self, tensors, lists, calls, depth):
        tensors, lists, calls = [*tensors], [*lists], [*calls]
        for _ in range(self.random.randint(2, 5 if depth else 20)):
            dice = self.random.random()
            a, b = self.random.choices(tensors[-6:], k=2)
            if dice < 0.35 or not calls:
                calls.append(self.call(tensors, lists))
                tensors.append(self.emit(calls[-1]))
            elif dice < 0.7:
                tensors.append(self.emit(self.random.choice(calls)))
            elif dice < 0.8:
                self.define(f"aten::add_({a}, %two)")
            elif dice < 0.88:
                lists.append(self.define(f"prim::ListConstruct({a}, {b})", "Tensor[]"))
            elif dice < 0.92:
                self.define(f"aten::append({self.random.choice(lists)}, {a})", "Tensor[]")
            elif depth < 2:
                tensors.append(self.nested(tensors, lists, calls, depth))
        return tensors, lists

    def program(self):
        tensors, _ = self.block(["%x", "%y"], ["%inputs"], [], 0)
        total = "%x"
        for tensor in self.random.sample(tensors, len(tensors) // 2):
            total = self.define(f"aten::add({total}, {tensor})")
        numbers = {"zero": 0, "two": 2, "minus_two": -2, "last": -1}
        return "\n".join(
            [
                "graph(%x : Float(2, 2), %y : Float(2, 2), %flag : bool, %index : int):",
                *(f"%{name} : int = prim::Constant[value={n}]()" for name, n in numbers.items()),
                "%true : bool = prim::Constant[value=1]()",
                "%sizes : int[] = prim::ListConstruct(%two, %two)",
                "%inputs : Tensor[] = prim::ListConstruct(%x, %y)",
                *self.lines,
                f"return ({', '.join([total, *self.random.choices(tensors, k=3)])})",
            ]
        )


def observe(graph, seed):
    """The results, the inputs afterwards, and which of them share memory."""
    x = torch.arange(4.0).view(2, 2)
    inputs = [x, x if seed % 3 == 0 else x + 5]
    outputs = fuseline.interpret(graph, *inputs, seed % 2 == 0, seed // 2 % 2)
    return [tensor.tolist() for tensor in (*outputs, *inputs)], sharing(list(outputs), inputs)


@pytest.mark.parametrize("name", ["cse", "dce", "fold_constants", "optimize"])
def test_a_pass_keeps_results_writes_and_sharing(name):
    changes = 0
    for seed in range(PROGRAMS):
        text = Writer(seed).program()
        graph = fuseline.parse(text)
        changes += getattr(fuseline.passes, name)(graph)
        assert observe(graph, seed) == observe(fuseline.parse(text), seed), f"{text}\n{graph}"
    assert changes > PROGRAMS // 4
