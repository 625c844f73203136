"""The loops of a plan for dynamic sizes are as simple as those for fixed ones."""

import re

import torch

import fuseline
from support import assert_same, cases, function_of, plan_of, sample


def dividing_accesses(plan):
    """Lines whose lanes divide, or that divide an innermost loop's variable by a dynamic size."""
    found, loops = [], []
    for line in plan.splitlines():
        if line.endswith("{"):
            if loops and " for " in line:
                loops[-1][1].clear()
                loops[-1][0] = None
            variable = re.match(r" *for (\w+)", line)
            loops.append([variable and variable[1], []])
        elif line.endswith("}"):
            found += loops.pop()[1]
        elif loops:
            for dividend in re.findall(r"(?:div|mod)\(([^,]*), [^)]*[a-z]", line):
                if loops[-1][0] in re.findall(r"\w+", dividend):
                    loops[-1][1].append(line)
            found += re.findall(r".*(?:div|mod)\([^,]*lane.*", line)
    return found


@cases("""
    (x.transpose(1, 2) + 1).reshape(x.size(0), -1, 24).tanh()
    x.permute(0, 3, 1, 2).contiguous().softmax(-1)
    F.layer_norm(F.linear(x, W).relu() + x, (24,))
    F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2) @ W.repeat(3, 1)
    F.max_pool2d(F.conv2d(x.permute(0, 3, 1, 2), W[..., None, None].repeat(1, 1, 2, 2)), 2)
    torch.cat([x, x.flip(2)], 2)[:, :, 1:] * 2
""")
def test_inner_loops_hold_no_division(line):
    weight = sample(24, 24) / 5
    body = function_of(line, "xW")
    open_sizes = ({0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO},)
    x = sample(5, 3, 11, 24)
    graph = fuseline.capture(lambda x: body(x, weight), (x,), dynamic_shapes=open_sizes)
    assert not str(graph.inputs[0].type).startswith("Float(5")
    assert dividing_accesses(plan_of(graph, "--size", "11")) == []
    other = sample(4, 3, 18, 24)
    assert_same(fuseline.compile(graph)(other), body(other, weight))
