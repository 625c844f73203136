"""Loading a checkpoint may leave tensors on a private mapping of its file.

PyTorch cannot clone such memory lazily, so nothing would show a write to it, and it could not be
packed. The file is unmapped once no tensor lies on it.
"""

import bisect

import torch

from fuseline._capture.copies import is_ordinary, overlapping
from fuseline._core import Window


def copy_mapped_tensors(module: torch.nn.Module) -> None:
    """Gives those of `module` memory of their own, as converting it to another dtype would."""
    tensors = filter(is_ordinary, [*module.parameters(), *module.buffers()])
    foreign = [tensor for tensor in tensors if not tensor.untyped_storage().resizable()]
    bounds = _bounds_of_mapped_files() if foreign else []
    mapped = [x for x in foreign if bisect.bisect(bounds, Window(x).address) % 2 == 1]
    shared = overlapping(mapped)
    for tensor in mapped:
        if id(tensor) not in shared:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


def _bounds_of_mapped_files() -> list[int]:
    """The start and the end of each private mapping of a file, in rising order."""
    bounds: list[int] = []
    with open("/proc/self/maps", "rb") as mappings:
        for addresses, permissions, _, _, inode, *_ in map(bytes.split, mappings):
            if permissions.endswith(b"p") and inode != b"0":
                bounds += (int(address, 16) for address in addresses.split(b"-"))
    return bounds
