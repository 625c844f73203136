"""Writes the first inputs of the readers' fuzzers, into a folder for each under the one given."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch.export import Dim

import onnx_nodes
from exporting import Function, entries_of, pack, save
from scripted_module import Everything


def state(self, x):
    with torch.no_grad():
        self.total.add_(x.mul_(2))
    return {"parts": self.total.split(1), "scaled": self.rows[[0], None].half() * 0.5, "n": None}


def control(self, x):
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + 1,), (y,))


def sizes(self, x, rest, n):
    holds = x.shape[0] % 2 == 0 and max(x.shape[0], 5) != 7
    return x.new_ones(x.shape[0] ** 2 // n) + rest["k"][0].sum() if holds else x


def write_archives(folder):
    buffers = {"total": torch.zeros(2), "rows": torch.zeros(3, 4)[1:].t()}
    shapes = (({0: Dim.AUTO}, {"k": [{0: 2 * Dim("n", max=9) + 1}]}, Dim.DYNAMIC),)
    programs = {
        "state": (Function(state, **buffers), [torch.ones(2)], {}),
        "functional": (Function(state, **buffers), [torch.ones(2)], {"decompose": True}),
        "control": (Function(control), [torch.ones(2)], {}),
        "sizes": (
            Function(sizes),
            [torch.ones(4), {"k": [torch.ones(7)]}, 3],
            {"dynamic_shapes": shapes},
        ),
    }
    for name, (module, inputs, options) in programs.items():
        path = save(folder / f"{name}.pt2", module, *inputs, **options)
        write_forms(path, folder / name)

    scripted = torch.jit.script(Everything().eval())
    scripted.save(folder / "script.pt")
    write_forms(folder / "script.pt", folder / "script")
    for path in Path(__file__).parent.glob("old_archives/*.pt"):
        write_forms(path, folder / path.stem)


def write_forms(archive, stem):
    """The archive, compressed, and as the tree of its entries."""
    entries = {key: data for key, data in entries_of(archive).items() if "sample" not in key}
    pack(stem.with_suffix(".zip"), entries, zipfile.ZIP_DEFLATED)
    tree = {
        key: json.loads(data) if key.endswith(".json") else data.decode("latin-1")
        for key, data in entries.items()
    }
    stem.with_suffix(".json").write_text(json.dumps(tree, separators=(",", ":")))


def write_models(folder):
    for case in onnx_nodes.cases():
        for form in onnx_nodes.FORMS:
            data = onnx_nodes.in_form(case, form)[0].SerializeToString()
            if len(data) < 2000:
                (folder / f"{case.name}_{form}").write_bytes(data)


def write_arrays(folder):
    array = np.arange(6).reshape(2, 3)
    arrays = [array, np.asfortranarray(array, ">f2"), array[:0] > 1, np.zeros((), "i4,f4")]
    for index, array in enumerate(arrays):
        with open(folder / f"{index}.npy", "wb") as file:
            np.lib.format.write_array(file, array, version=(1 + index % 3, 0))


def write_tensors(folder):
    tensors = {"a": torch.ones(2, 3), "b": torch.tensor(True), "c": torch.ones(0).bfloat16()}
    safetensors.torch.save_file(tensors, folder / "tensors", metadata={"format": "pt"})


WRITERS = {
    "archive": write_archives,
    "onnx": write_models,
    "npy": write_arrays,
    "safetensors": write_tensors,
}

for name, write in WRITERS.items():
    folder = Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    write(folder)
