"""Trains a small force field, builds it as a C library, and runs `simulate_forces.c` on it.

The network learns the energy of a pair of atoms from Morse's potential. The forces are the
derivative of the whole energy, which `forward` takes by autograd.

    python examples/simulate_forces.py [FOLDER]
"""

import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import fuseline
from c_program import compile_c

CUTOFF, MOST_ATOMS = 3.0, 216


class ForceField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0.5, CUTOFF, 16))
        self.net = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 1))

    def pair_energy(self, distance: Tensor) -> Tensor:
        features = (-16 * (distance[:, None] - self.centres).square()).exp()
        return self.net(features)[:, 0] * (1 + torch.cos(torch.pi * distance / CUTOFF))

    @torch.enable_grad()
    def forward(self, positions: Tensor) -> dict[str, Tensor]:
        positions = positions.detach().requires_grad_()
        are_near = (positions[:, None] - positions).norm(dim=2) < CUTOFF
        first, second = are_near.triu(1).nonzero().unbind(1)
        energy = self.pair_energy((positions[first] - positions[second]).norm(dim=1)).sum()
        (slopes,) = torch.autograd.grad(energy, positions)
        return {"energy": energy.detach(), "forces": -slopes}


def trained() -> ForceField:
    model = ForceField()
    distance = torch.linspace(0.6, CUTOFF, 400)
    morse = (1 - torch.exp(-3 * (distance - 1))).square() - 1
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(600):
        optimizer.zero_grad()
        nn.functional.mse_loss(model.pair_energy(distance), morse).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = trained()
    atoms = torch.export.Dim("atoms", min=2, max=MOST_ATOMS)
    program = fuseline.compile(model, dynamic_shapes={"positions": {0: atoms}})
    program.build(folder, "field", example_inputs=torch.rand(30, 3))
    simulate = compile_c(Path(__file__).with_suffix(".c"), folder, "field")

    for side in (2, 4):
        cube = torch.cartesian_prod(*[torch.arange(side * 1.0)] * 3)
        start = cube + torch.randn_like(cube) / 50
        print(f"{len(start)} atoms, whose energy in eager is {model(start)['energy']:.3f}")
        text = "\n".join(" ".join(map(str, atom)) for atom in start.tolist())
        print(subprocess.check_output([simulate], input=text, text=True))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/simulate_forces"))
