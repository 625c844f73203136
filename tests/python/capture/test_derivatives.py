"""Derivatives that are taken inside `forward`, by autograd or by `torch.func`."""

import random

import pytest
import torch
from torch import func, nn

import fuseline
from built import Library
from support import assert_same_values, sample


def network():
    return nn.Sequential(
        nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 8), nn.Sigmoid(), nn.Linear(8, 2)
    )


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    @torch.enable_grad()
    def forward(self, x):
        x = x.detach().requires_grad_()
        energy = self.net(x[:, None] - x).mean()
        return energy.detach(), -torch.autograd.grad(energy, x)[0]


@torch.enable_grad()
def laplacian(net, x):
    x = x.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    terms = [torch.autograd.grad(slopes[:, i].sum(), x, retain_graph=True)[0] for i in range(3)]
    return sum(term[:, i] for i, term in enumerate(terms))


TRANSFORMS = {
    "laplacian": laplacian,
    "grad": lambda net, x: func.grad(lambda x: net(x).sum())(x),
    "jacrev": lambda net, x: torch.vmap(func.jacrev(net))(x),
    "jacfwd": lambda net, x: torch.vmap(func.jacfwd(net))(x),
    "hessian": lambda net, x: torch.vmap(func.hessian(net))(x),
    "jvp": lambda net, x: func.jvp(net, (x,), (x.cos(),)),
    "vjp": lambda net, x: func.vjp(net, x)[1](x[:, :2]),
    "jacobian": lambda net, x: torch.autograd.functional.jacobian(net, x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@torch.no_grad()
def test_a_transform_is_compiled_and_built(name, tmp_path, recordings):
    net = network()

    def body(x):
        return TRANSFORMS[name](net, x)

    program = fuseline.compile(body, sample(5, 3), strict=True)
    program.build(tmp_path)
    recorded, x = len(recordings), sample(5, 3)
    assert_same_values(program(x), body(x))
    assert_same_values(Library(tmp_path)(x), body(x))
    assert len(recordings) == recorded


def test_an_empty_tensor_may_be_made_within_vmap():
    def row_of(row):
        nothing = torch.arange(3)[:0].neg()
        return row.new_zeros(3) + row + nothing.sum()

    x = sample(5, 3)
    assert_same_values(fuseline.compile(lambda x: torch.vmap(row_of)(x))(x), x)


def test_numbers_may_be_drawn_before_vmap():
    def body(x):
        noise = torch.rand(3)
        return noise, torch.vmap(torch.sin)(x + 1)

    x = sample(5, 3)
    noise, result = fuseline.compile(body)(x)
    assert ((noise >= 0) & (noise < 1)).all()
    assert_same_values(result, (x + 1).sin())


@pytest.mark.parametrize(("randomness", "rows"), [("same", 1), ("different", 5)])
def test_numbers_may_be_drawn_within_vmap(randomness, rows):
    noisy = torch.vmap(lambda row: torch.rand(3) + row.sin(), randomness=randomness)
    program = fuseline.compile(lambda x: noisy(x))
    first, second = (program(torch.zeros(5, 3)) for _ in range(2))
    assert len(first.unique(dim=0)) == len(second.unique(dim=0)) == rows
    assert not first.equal(second)


def test_one_library_gives_the_forces_on_any_number_of_atoms(tmp_path):
    model, atoms = Forces(), torch.export.Dim("atoms", min=2, max=40)
    fuseline.compile(model, sample(5, 3), dynamic_shapes=({0: atoms},)).build(tmp_path)
    library = Library(tmp_path, threads=2)
    for count in (2, 9, 40):
        x = sample(count, 3)
        assert_same_values(library(x, atoms=count), model(x))


def test_a_derivative_leaves_no_gradient_behind():
    model, x = Forces(), sample(5, 3)
    assert_same_values(fuseline.compile(model)(x), model(x))
    assert not x.requires_grad and all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("effect", [lambda: print("once"), lambda: random.random()])
def test_a_first_call_never_repeats_an_effect_to_take_a_derivative(effect):
    def body(x):
        effect()
        return func.grad(lambda y: y.sin().sum())(x)

    with pytest.raises(fuseline.Unsupported, match="example inputs"):
        fuseline.compile(body)(sample(3))
