"""The names and files that the snippets of the reference take for granted."""

import multiprocessing

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fuseline


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)

    def forward(self, x):
        return self.layer(x).relu()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, input_ids, attention_mask):
        return self.embedding(input_ids) * attention_mask[..., None]


def function(x):
    return x.sin().exp() + x.sin()


def prepare(snippets):
    """Writes the files that `snippets` name, and returns the names that they may use."""
    model, x = Model(), torch.randn(4, 6)
    encoder, ids, mask = Encoder(), torch.randint(10, (2, 5)), torch.ones(2, 5, dtype=torch.int64)
    np.save("x.npy", x.numpy())
    fuseline.capture(model, (x,)).save("model.ir")
    if "model.pt2" in snippets:
        torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    if "model.pt " in snippets:
        torch.jit.script(model).save("model.pt")
    if "model.onnx" in snippets:
        names = ["input_ids", "attention_mask"]
        axes = {name: {0: "batch_size"} for name in names}
        torch.onnx.export(
            encoder, (ids, mask), "model.onnx", input_names=names, dynamic_axes=axes, dynamo=False
        )
    return {
        **{module.__name__: module for module in (torch, fuseline, multiprocessing)},
        **{"F": nn.functional, "make_fx": make_fx, "function": function},
        **{"model": model, "x": x, "target": torch.zeros(4, dtype=torch.int64)},
        **{"encoder": encoder, "ids": ids, "mask": mask},
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "program": fuseline.compile(model),
    }
