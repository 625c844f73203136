"""What the minifier's tests share. Worker processes import it too, so it stays light."""

import os
import random
import runpy

import torch

import fuseline

GLUE = ("prim::Constant", "prim::ListConstruct", "prim::TupleConstruct")


def kinds(graph):
    """Of the operators, in blocks too."""
    found = []
    for node in graph.nodes:
        found += [node.kind] * (node.kind not in GLUE)
        found += [kind for block in node.blocks for kind in kinds(block)]
    return found


def has(*wanted):
    return lambda graph, inputs: all(kind in kinds(graph) for kind in wanted)


def haystack(length, needles=None):
    """A chain of two operators a step, with an `atan2` in it or else `needles` by step."""
    needles = {length * 3 // 5: "atan2"} if needles is None else needles
    choice, values = random.Random(1).choice, ["%x", "%y"]
    lines = ["graph(%x : Float(64, 64), %y : Float(64, 64)):"]
    for step in range(length):
        kind = needles.get(step, choice(["add", "mul"]))
        lines.append(f"%s{step} : Tensor = aten::{kind}({values[-1]}, {choice(values[-8:])})")
        lines.append(f"%t{step} : Tensor = aten::tanh(%s{step})")
        values.append(f"%t{step}")
    graph = fuseline.parse("\n".join([*lines, f"return ({values[-1]})"]))
    return graph, [torch.randn(64, 64), torch.randn(64, 64)]


def run_script(folder):
    """What `repro.py` gives, in this process."""
    script = runpy.run_path(os.path.join(folder, "repro.py"))
    return script["forward"](*script["make_inputs"]())


def sin_becomes_cos(graph):
    for node in graph.nodes:
        node.kind = node.kind.replace("aten::sin", "aten::cos")
    return True


def wrong_backend(module, example_inputs):
    for node in module.graph.nodes:
        if node.target in (torch.sin, torch.ops.aten.sin.default):
            node.target = torch.cos
    module.recompile()
    return module
