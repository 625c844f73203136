"""The backward operators, on the arguments that autograd gives them."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline._aten import ATEN_CODES, type_text
from fuseline._capture.operators import operator_for
from support import TOLERANCES, cases, function_of, sample

LINES = """
    x.relu() + x.sigmoid() + x.tanh() + F.silu(x) + F.mish(x) + F.logsigmoid(x)
    F.gelu(x) + F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + F.glu(x, 1).sum()
    F.elu(x, 0.7) + F.elu_(x * 1, 1.3) + F.selu(x) + F.celu(x, 0.5) + F.leaky_relu(x, 0.2)
    [f(x.round() * 1.5) for f in (F.hardswish, F.hardsigmoid, F.relu6, F.relu, F.leaky_relu)]
    F.hardshrink(x) + F.softshrink(x, 0.3) + F.threshold(x, 0.2, 5) + F.prelu(x, v)
    x.softmax(1), x.log_softmax(-1), x.transpose(1, 3).softmax(0), x[0, 0, 0, 0].log_softmax(0)
    torch.native_dropout(x, 0.3, True)[0]
    [F.mse_loss(x, x.detach().flip(0), reduction=how) for how in ("none", "mean", "sum")]
    F.smooth_l1_loss(x, x.flip(1), beta=0.5), F.huber_loss(x, x.flip(1), "sum", 0.7)
    F.binary_cross_entropy(x.sigmoid(), x.detach().flip(1).sigmoid(), x.detach()[0].abs())
    [F.nll_loss(x, i % 4, v.detach().abs(), ignore_index=2, reduction=r) for r in ("none", "mean")]
    [F.nll_loss(x[:, :, 0, 0], i[:, 0, 0] % 4, reduction=r) for r in ("none", "mean", "sum")]
    F.nll_loss(v, i[0, 0, 0] % 4), F.nll_loss(x[:, :, 0, 0], i[:, 0, 0] * 0 - 100)
    F.layer_norm(x, [6], w[0, 0, 0].repeat(2), w[1, 0, 0].repeat(2)), F.layer_norm(x, [4, 7, 6])
    F.layer_norm(v, [4], v * 2), F.layer_norm(x.detach().transpose(1, 3), [4], None, v)
    F.group_norm(x, 2, v, v * 2), F.group_norm(last(x), 4), F.group_norm(x.flatten(2), 1, v)
    F.batch_norm(x, None, None, v, v * 2, True), F.batch_norm(x[..., 0, 0], *[None] * 4, True)
    F.batch_norm(last(x), v.detach(), v.detach().abs(), v, v * 2), F.instance_norm(x, weight=v)
    torch._weight_norm(w, w[:, :1, :1, :1] * 2), torch._weight_norm(x, x[:1, :1, :1] * 2, 3)
    F.conv2d(x, w, w[:, 0, 0, 0], padding=1), F.conv2d(last(x), w, stride=2)
    F.conv2d(x, w[:, :2], None, (3, 2), (2, 0), (1, 2), groups=2), F.conv2d(x, w[..., :1], None, 4)
    F.conv2d(x, w[:4, :1], v, 2, 1, groups=4), F.conv2d(x, w[:, :1], groups=4), F.conv2d(x, w[:1])
    F.conv1d(x[:, :, 0], w[:, :, 0], None, 2, 3), F.conv3d(x[:, None], w[:, None], None, 2, 1)
    F.conv_transpose2d(x, w[:4], v, 2, 1, 1), F.conv_transpose2d(x, w[:4], None, 1, 0, 1, 2, 2)
    F.conv2d(x[:0], w), F.conv2d(x.detach(), w), F.conv2d(x, w.detach(), padding=4)
    F.max_pool2d(x, 2), F.max_pool2d(last(x), 3, 2, 1, 1, True), F.max_pool2d(x[0], 2, 1, 0, 2)
    F.max_pool3d(x, 2, 1), F.adaptive_max_pool2d(x, (3, 4)), F.fractional_max_pool2d(x, 2, 3)
    F.interpolate(last(x), None, 2), F.interpolate(x, None, (1.1, 2.1)), F.interpolate(x[0], 17)
    F.interpolate(x[None], (2, 9, 12), mode="nearest-exact"), F.interpolate(x, (3, 4))
    F.avg_pool2d(x, 2), F.avg_pool2d(last(x), 3, 2, 1, True), F.avg_pool2d(x, 2, 3, 1, True, False)
    F.avg_pool2d(x[0], (3, 2), 1, 1, divisor_override=5), F.avg_pool2d(x, 1, 4)
    F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(last(x), (9, 4))
    F.avg_pool3d(x.double(), 3, 2, 1, True), F.adaptive_avg_pool3d(x, (3, 20, 1))
    F.embedding(i, x[0, 0]), F.embedding(i, x[0, 0], 2, scale_grad_by_freq=True)
    x[1], x[:, 1:3], x[..., -4:], x[:, :, -90:2], x[:, ::2], x[:, 9:], x.diagonal(1, 1, 3)
    F.pad(x, (1, 2, 3, 0), "reflect"), F.pad(x, (2, -1, 0, 9), "replicate")
    F.pad(x[0], (2, 2), "reflect"), F.pad(x, (1, 0, 1, 1, 2, 2), "replicate")
    x.masked_scatter(i[:, None] > 3, x.flip(0)), v.masked_scatter(v > 9, v[:0])
    [F.embedding_bag(i[0], x[0, 0], mode=m, padding_idx=3) for m in ("sum", "mean", "max")]
    [F.embedding_bag(i[0, 0], x[0, 0], torch.tensor([0, 2, 2]), mode=m) for m in ("mean", "max")]
    F.embedding_bag(i[0], x[0, 0], mode="sum", per_sample_weights=x[1, 1])
    [torch.cdist(x.double(), x[0, :, :3].double(), p) for p in (0, 0.5, 1, 2, 3, INF)]
    [F.pdist(x[0, 0].double(), p) for p in (1, 1.5, 2)], F.pdist(x[0, 0, :1].double())
    [warp(x, x[..., :2], "bilinear", p, a) for p in ("border", "reflection") for a in (False, True)]
    warp(x, x[..., :2], "nearest"), warp(x, x[..., :2], "bicubic", "reflection")
    warp(x, x[..., 4:]), warp(x[:, None], x[:, None, ..., 3:], aligns=True)
    warp(x[:, None], x[:, None, ..., :3], "bilinear", "reflection"), warp(x.detach(), x[..., :2])
    attend(x, x.flip(0), x * 2), attend(x[:, :, :3], x, x.flip(1), is_causal=True, scale=0.3)
    attend(x, x[:, :2], x[:, 2:], enable_gqa=True), attend(x, x, x, (i[0, :, :1] > 3).expand(7, 7))
"""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "_backward" in op.name() or "_for_cpu" in op.name():
            self.calls.append((op, operator_for(op).in_order(args, kwargs or {}), result))
        return result


def recorded(line, dtype):
    helpers = {
        "attend": F.scaled_dot_product_attention,
        "warp": lambda x, grid, mode="bilinear", padding="zeros", aligns=False: F.grid_sample(
            x.double(), grid.double() * 1.01, mode, padding, aligns
        ),
        "last": lambda x: x.contiguous(memory_format=torch.channels_last),
    }
    floats = [sample(*sizes, dtype=dtype) for sizes in [(3, 4, 7, 6), (8, 4, 3, 3), (4,)]]
    inputs = [*(x.requires_grad_() for x in floats), torch.randint(7, (3, 7, 6))]
    with Recorder() as recorder:
        results = tree_leaves(function_of(line, [*"xwvi", *helpers])(*inputs, *helpers.values()))
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])
    return recorder.calls


def as_graph(calls):
    """One graph of all the calls, with the tensors that they take and eager's results."""
    graph, inputs, results = fuseline.Graph(), [], []
    for op, arguments, result in calls:
        values = []
        for argument in arguments:
            if torch.is_tensor(argument):
                inputs.append(argument.detach())
                values.append(graph.add_input("", type_text(argument)))
            else:
                is_code = isinstance(argument, torch.dtype | torch.layout | torch.memory_format)
                values.append(graph.constant(ATEN_CODES[argument] if is_code else argument))
        wanted = result if isinstance(result, tuple) else (result,)
        node = graph.insert(op._schema.name, values, ["Tensor"] * len(wanted))
        for output, tensor in zip(node.outputs, wanted, strict=True):
            # Eager may give a gradient that was not asked for.
            is_masked = op._schema.arguments[-1].name == "output_mask"
            if not is_masked or arguments[-1][node.outputs.index(output)]:
                graph.add_output(output)
                results.append((op, tensor))
    return graph, inputs, results


@cases(LINES)
def test_backward_operators_give_eagers_results(line):
    runs = {
        torch.float32: lambda graph, *inputs: fuseline.compile(graph)(*inputs),
        torch.float64: fuseline.interpret,
        torch.bfloat16: fuseline.interpret,
    }
    for dtype, run in runs.items():
        graph, inputs, results = as_graph(recorded(line, dtype))
        assert results
        for ours, (op, theirs) in zip(tree_leaves(run(graph, *inputs)), results, strict=True):
            # Sums cancel, so the error is in proportion to the largest element.
            tolerance = TOLERANCES[theirs.dtype][0]
            largest = theirs.abs().max().item() if theirs.numel() else 0
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=tolerance * largest, msg=f"{op}: {{}}".format
            )
            assert ours.squeeze().stride() == theirs.squeeze().stride() or not theirs.numel(), op
