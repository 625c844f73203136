"""Makes `.pt2` archives, and changed copies of them."""

import json
import zipfile

import torch
from torch import nn


class Function(nn.Module):
    """A module with these buffers, whose `forward` is `body(module, *args)`."""

    def __init__(self, body, **buffers):
        super().__init__()
        self.body = body
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.body(self, *args)


def save(path, module, *args, decompose=False, **options):
    exported = torch.export.export(module, args, **options)
    torch.export.save(exported.run_decompositions() if decompose else exported, path)
    return path


def entries_of(path):
    """By their names within the archive's one folder."""
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def pack(path, entries, compression=zipfile.ZIP_STORED, folder="model/"):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in entries.items():
            archive.writestr(folder + name, contents)
    return path


def with_field(entries, name, keys, value):
    """With another value in the JSON of the entry `name`, at keys such as `a/0/b`."""
    parent = whole = json.loads(entries[name])
    *path, last = (int(key) if key.isdigit() else key for key in keys.split("/"))
    for key in path:
        parent = parent[key]
    parent[last] = value
    return {**entries, name: json.dumps(whole)}
