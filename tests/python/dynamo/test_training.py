"""Training through `torch.compile`, with no operator left to PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from exporting import Function
from support import assert_same, sample

pytestmark = pytest.mark.filterwarnings("error:Fuseline")


def perceptron():
    layers = nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 32), nn.Tanh(), nn.Linear(32, 10)
    return nn.Sequential(*layers), lambda rows: (sample(rows, 20), torch.randint(10, (rows,)))


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, 2), nn.GroupNorm(4, 16), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 10)),
    )
    return model, lambda rows: (sample(rows, 3, 16, 16), torch.randint(10, (rows,)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 32), nn.Linear(32, 30)
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True)

    def forward(self, tokens):
        mask = torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)
        return self.head(self.layer(self.words(tokens), mask, is_causal=True)).flatten(0, 1)


def transformer():
    return Transformer(), lambda rows: (
        torch.randint(30, (rows, rows + 3)),
        torch.randint(30, (rows * (rows + 3),)),
    )


def train(model, batches, wrap):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loss_of = wrap(lambda x, target: F.cross_entropy(model(x), target))
    losses = []
    for x, target in batches:
        optimizer.zero_grad()
        losses.append(loss_of(x, target))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach(), model.state_dict()


@pytest.mark.parametrize(
    "make, dynamic",
    [(perceptron, False), (convolutional, False), (transformer, False), (transformer, True)],
)
def test_twenty_steps_give_eagers_losses(dynamo, make, dynamic):
    model, batch_of = make()
    batches = [batch_of(6 + dynamic * extra) for extra in (0, 5, 1, 8)] * 5
    wanted = train(copy.deepcopy(model), batches, lambda function: function)
    got = train(model, batches, lambda f: dynamo(f, dynamic=dynamic, options={"strict": True}))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
    assert got[0][-4:].sum() < got[0][:4].sum()
    assert [program.stats.compilations for program in dynamo.programs] == [1, 1]


def test_one_plan_trains_on_images_of_any_size(dynamo):
    layer = nn.Conv2d(2, 3, 3, 2)
    compiled = dynamo(lambda x: F.avg_pool2d(layer(x), 2), dynamic=True, options={"strict": True})
    for sizes in (4, 2, 9, 12), (5, 2, 14, 11):
        x = sample(*sizes).requires_grad_()
        results = compiled(x), F.avg_pool2d(layer(x), 2)
        assert_same(*(torch.autograd.grad(y.sin().sum(), (x, layer.weight)) for y in results))
    assert [program.stats.compilations for program in dynamo.programs] == [1, 1]


def check_gradients(compile, function, *inputs):
    def run(function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        given = [leaf * 1 for leaf in leaves]
        result = function(*given)
        torch.manual_seed(1)
        return result, given, torch.autograd.grad(result, leaves, torch.randn_like(result))

    torch.testing.assert_close(run(compile(function)), run(function))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad * 2


def with_a_break(x, y):
    z = x @ y.t()
    return z.exp_() if z.sin().sum() > -99 else z


def with_writes(x, y):
    x[1:].mul_(2)
    z = x + y
    z[:, 0] = y[:, 1]
    return z.tanh()


@pytest.mark.parametrize(
    "function",
    [
        with_a_break,
        with_writes,
        lambda x, y: Doubled.apply(x) * y,
        lambda x, y: checkpoint(lambda z: (z @ y.t()).sin(), x, use_reentrant=False).cos(),
        lambda x, y: F.interpolate(x[None, None], scale_factor=2, mode="bilinear") * y.max(),
    ],
)
def test_gradients_are_eagers(dynamo, function):
    check_gradients(dynamo, function, sample(4, 6), sample(4, 6))


def update_then_use(module, x):
    module.scale.add_(1)
    return x * module.scale.clone()


def use_then_update(module, x):
    y = x / (module.scale.abs() + 1e-5).sqrt()
    module.scale.lerp_(x.detach().var(0), 0.1)
    return y


def update_a_view(module, x):
    y = x * module.scale[None].exp()
    module.scale[1:].mul_(0.5)
    return y


def update_after_a_break(module, x):
    y = (x * 2).sin() * (module.scale + 1)
    torch._dynamo.graph_break()
    module.scale.add_(1)
    x.mul_(3)
    return y


@pytest.mark.parametrize(
    "body", [update_then_use, use_then_update, update_a_view, update_after_a_break]
)
def test_gradients_are_of_the_values_before_a_write(dynamo, body):
    def run(wrap):
        module = wrap(Function(body, scale=torch.arange(1.0, 5)))
        results = [module(rows * 1) for rows in x]
        return results, torch.autograd.grad(sum(results).square().sum(), x), module.scale

    x = sample(2, 3, 4).requires_grad_()
    torch.testing.assert_close(run(dynamo), run(lambda module: module))


@pytest.mark.parametrize("offsets", [(4, 5, 0, 1), (1, 1, 2, 4)])
def test_written_inputs_may_overlap_in_another_way(dynamo, offsets):
    def body(first, second):
        first.add_(1)
        return second * weight

    weight, compiled = sample(3).requires_grad_(), dynamo(body)
    with pytest.warns(UserWarning, match="its inputs overlap in a new way"):
        for offset in offsets:
            ours, theirs = torch.arange(8.0), torch.arange(8.0)
            got = compiled(ours[:3], ours[offset : offset + 3])
            assert_same((got, ours), (body(theirs[:3], theirs[offset : offset + 3]), theirs))


def test_a_later_backward_pass_may_retain_its_graph(dynamo):
    x = sample(3, 3).requires_grad_()
    compiled = dynamo(lambda x: (x @ x).sin().sum())
    first = torch.autograd.grad(compiled(x), x)
    loss = compiled(x)
    assert_same(torch.autograd.grad(loss, x, retain_graph=True), first)
    assert_same(torch.autograd.grad(loss, x), first)


def test_a_result_may_be_changed_in_place(dynamo):
    def body(x):
        y = x.t().exp().contiguous()
        return y, y.t() @ y

    x = sample(3, 4).requires_grad_()
    y, _ = dynamo(body)(x)
    assert_same(y.add_(1), x.t().exp().contiguous() + 1)


def test_the_gradient_of_dropout_has_the_same_mask(dynamo):
    compiled = dynamo(lambda x: F.dropout(x, 0.25))
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(3)
    first, second = compiled(x), compiled(x)
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())
    assert abs((first == 0).float().mean() - 0.25) < 0.03 and not first.equal(second)
    torch.manual_seed(3)
    assert compiled(x).equal(first)


def test_a_checkpoint_draws_its_numbers_again(dynamo):
    compiled = dynamo(lambda x: checkpoint(lambda y: F.dropout(y, 0.5), x, use_reentrant=False))
    x = torch.ones(100, requires_grad=True)
    with pytest.warns(UserWarning, match="runs these in PyTorch: run_.*_rng_state"):
        result = compiled(x)
        assert_same(torch.autograd.grad(result.sum(), x)[0], result.detach())


def test_autocast(dynamo):
    model, batch_of = perceptron()
    x, target = batch_of(8)

    def step(model):
        with torch.autocast("cpu"):
            scores = model(x)
            loss = F.cross_entropy(scores, target)
        return scores, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(step(dynamo(model)), step(model), rtol=2e-2, atol=2e-3)
