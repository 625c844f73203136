"""Graphs from Python: PyTorch's text, editing, files, and control flow in the interpreter."""

import pytest
import safetensors.torch
import torch
from torch import Tensor, nn

import fuseline
from support import assert_same, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def branches(x: Tensor, count: int, extra: Tensor | None) -> tuple[Tensor, list[Tensor], int]:
    history = [x]
    for index in range(count):
        x = x * 0.5 if x.sum() > 0.5 else x + index
        history.append(x)
    if extra is not None:
        x = x + extra
    iterations = 0
    while bool(x.abs().max() < 100) and iterations < 50:
        x = x * 2
        iterations += 1
    if count == 7:
        raise ValueError('not "seven"\té')
    return x.view([1, -1]), history, iterations + len(history) + x.size(0)


def writes(x: Tensor, y: Tensor) -> Tensor:
    before = x.exp()
    x[1:].mul_(3).add_(y[1:], alpha=2)
    y.t()[0].fill_(7)
    y[0].copy_(x[1])
    z = torch.zeros(3, 4)
    z += x
    return z.masked_fill_(y > 1, 0).clamp_(-1, 1) + before - x.exp()


def text_of(function):
    return str(torch.jit.script(function).inlined_graph)


@pytest.mark.parametrize("count, extra", [(0, None), (5, None), (3, sample(4))])
def test_ifs_and_loops_are_interpreted(count, extra):
    graph, x = fuseline.parse(text_of(branches)), sample(4)
    want = branches(x, count, extra)
    for _ in range(2):
        torch.testing.assert_close(fuseline.interpret(graph, x, count, extra), want)
        fuseline.passes.optimize(graph)


def test_a_scripted_exception_keeps_its_message():
    with pytest.raises(fuseline.ExecutionError, match='not "seven"\té'):
        fuseline.interpret(fuseline.parse(text_of(branches)), sample(4), 7, None)


def test_writes_are_interpreted_and_survive_the_passes():
    graph = fuseline.parse(text_of(writes))
    for _ in range(2):
        theirs = sample(3, 4), sample(3, 4)
        ours = [tensor.clone() for tensor in theirs]
        assert_same((fuseline.interpret(graph, *ours), ours), (writes(*theirs), theirs))
        fuseline.passes.optimize(graph)


def test_a_traced_function_compiles_from_its_text():
    table, half = torch.tensor([[1.0, -2.5], [3.0, 0.125]]), torch.tensor(0.5)

    def body(x):
        return (
            (x[:, 1:] * table + half + 2).view(x.size(0) * 2, -1).softmax(0) * table.t()[0, 1] / 4
        )

    x = sample(2, 3)
    assert_same(fuseline.compile(fuseline.parse(str(torch.jit.trace(body, x).graph)))(x), body(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(branches).graph,
        lambda: torch.jit.script(nn.LSTM(3, 4)).forward__0.inlined_graph,
        lambda: torch.jit.script(nn.TransformerEncoderLayer(8, 2, 8)).inlined_graph,
        lambda: (
            torch.jit.trace(
                nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU()), sample(1, 2, 3)
            ).inlined_graph
        ),
        lambda: (
            torch.jit.freeze(
                torch.jit.script(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Linear(9, 9)).eval())
            ).graph
        ),
        lambda: torch.jit.trace(lambda x: (x * 1j).abs(), sample(2)).graph,
    ],
)
def test_what_pytorch_prints_parses_and_prints_back(make):
    text = str(make())
    printed = str(fuseline.parse(text))
    assert str(fuseline.parse(printed)) == printed
    for word in ("aten::", "prim::", "block", "scope:", "#"):
        assert printed.count(word) == text.count(word)


def test_pytorch_reads_and_runs_what_we_print():
    def body(x, y):
        return torch.cat([x, y * -0.5], 1).to(torch.float64).sum((0,)).clamp(max=1e30).tanh()

    inputs = sample(2, 3), sample(2, 4)
    for graph in fuseline.capture(body, inputs), fuseline.compile(body, inputs).graph:
        function = torch._C._create_function_from_graph("body", torch._C.parse_ir(str(graph)))
        assert_same(function(*inputs), body(*inputs))


@pytest.mark.parametrize(
    "mangle",
    [
        lambda text: "\n".join(line.strip() for line in text.splitlines()),
        lambda text: "\ufeff\n\n" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n  ", "\n\t").replace("\n", " \n"),
        lambda text: text.replace("\n    ", "\n\u00a0\u00a0 \u00a0").rstrip(),
    ],
)
def test_layout_of_the_text_means_nothing(mangle, tmp_path):
    text = text_of(branches)
    (tmp_path / "graph.ir").write_bytes(mangle(text).encode())
    assert str(fuseline.load(tmp_path / "graph.ir")) == str(fuseline.parse(text))


def test_editing():
    graph = fuseline.parse(
        "graph(%x : Tensor): %y : Tensor = aten::sin(%x) %z : Tensor = aten::neg(%y) return (%z)"
    )
    sine, negation = graph.nodes
    assert sine.outputs[0].users == [negation] and sine.outputs[0].type.holds_tensor

    sine.kind = "aten::cos"
    two = graph.constant(2, before=negation)
    product = graph.insert("aten::mul", [sine.outputs[0], two], before=negation)
    with pytest.raises(fuseline.InvalidProgram, match="still used"):
        negation.erase()
    negation.outputs[0].replace_all_uses_with(product.outputs[0])
    negation.erase()
    assert not two.type.holds_tensor
    x = sample(3)
    assert_same(fuseline.compile(graph)(x), x.cos() * 2)

    sine.set_input(0, product.outputs[0])
    for action in graph.lint, lambda: fuseline.compile(graph), lambda: fuseline.passes.cse(graph):
        with pytest.raises(fuseline.InvalidProgram, match="not defined before its use"):
            action()
    with pytest.raises(fuseline.InvalidProgram, match="not in a block"):
        negation.erase()
    with pytest.raises(fuseline.InvalidProgram, match="another graph"):
        fuseline.Graph().add_output(two)


def test_a_saved_graph_loads_whole(tmp_path):
    layer, table = nn.Linear(6, 20).requires_grad_(False), sample(20, 4).bfloat16()

    def body(x):
        return layer(x) * table.t()[1:3].float().exp() + torch.tensor(0.1)

    x = sample(2, 6)
    for graph in fuseline.capture(body, x), fuseline.compile(body, x).graph:
        graph.save(tmp_path / "model.ir")
        assert (tmp_path / "model.ir").read_text().startswith("# fuseline ir 1\n")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["model.ir", "model.safetensors"]
        assert_same(fuseline.compile(tmp_path / "model.ir")(x), body(x))
        stored = safetensors.torch.load_file(tmp_path / "model.safetensors").values()
        assert any(
            tensor.shape == (20, 6) and torch.equal(tensor, layer.weight) for tensor in stored
        )
