"""Writes this folder's archives and their results for the PyTorch that runs it, from 1.0 on."""

import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        )
        self.recurrent = nn.LSTM(4, 3)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(3, 5), nn.LayerNorm(5))

    def forward(self, x):
        y = F.avg_pool2d(F.interpolate(self.features(x), scale_factor=2), 2)
        y = y.view(y.size(0), 4, -1).permute(2, 0, 1)
        y = self.recurrent(y)[0].mean(0) * torch.tensor([1.0, 2.0, 3.0])
        return F.log_softmax(self.head(y), 1), torch.cat([y, -y[:, 1:]], 1).max(1)[1]


class Scripted(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)
        self.register_buffer("shift", torch.randn(6))

    @torch.jit.script_method
    def forward(self, x, steps=3):
        # type: (Tensor, int) -> Tuple[Tensor, Tensor]  # noqa: F821
        for step in range(steps):
            x = self.layer(x) / 2 if bool(x.sum() > 0) else x - self.shift * float(step + 1)
        while bool(x.abs().max() < 20):
            x = x * 2
        return x, x.long() / 3


def without_sources(path):
    """The entries for debugging hold paths of the machine that wrote them."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist() if "debug" not in name}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in entries.items():
            archive.writestr(name, contents)


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(3, 2, 4, 6)
    results = {"x": x.numpy()}
    stem = Path(__file__).parent / "_".join(torch.__version__.split(".")[:2])
    traced = torch.jit.trace(Traced().eval(), x)
    for name, module in ("traced", traced), ("scripted", Scripted()):
        module.save(f"{stem}_{name}.pt")
        without_sources(f"{stem}_{name}.pt")
        for index, result in enumerate(module(x)):
            results[f"{name}{index}"] = result.detach().numpy()
    np.savez(f"{stem}.npz", **results)
