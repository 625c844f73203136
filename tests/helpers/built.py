"""Runs built libraries through their C interface, in `tests/aot/host.c`, under QEMU if need be."""

import functools
import platform
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

OWN = f"{platform.machine()}-linux-gnu"
ARM = "aarch64-linux-gnu"
SUCCESS, ARGUMENT, SIZES, DATA, MEMORY, THREADS, CPU = range(7)
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint16, torch.uint32, torch.complex64, torch.complex128),
)


class Failed(Exception):
    """Its arguments are the status and the message."""


def compiler(target=OWN):
    return "cc" if target == OWN else f"{target}-gcc"


def emulator(target=OWN):
    return [] if target == OWN else [f"qemu-{target.split('-')[0]}", "-L", f"/usr/{target}"]


@functools.cache
def _host_folder(target):
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).parents[1] / "aot/host.c"
    subprocess.run([compiler(target), source, "-ldl", "-o", f"{folder.name}/host"], check=True)
    return folder


class Library:
    """A context of a built model. Call it with the inputs, and with the sizes by name."""

    def __init__(self, folder, name="model", *, target=OWN, threads=1, under=None):
        host = [f"{_host_folder(target).name}/host", f"{folder}/lib{name}.so", name, str(threads)]
        self._process = subprocess.Popen(
            [*(under or emulator(target)), *host], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if status := self._word():
            raise Failed(status, "")
        self.sizes = [name.decode() for name in iter(self._bytes, b"")]

    def __del__(self):
        self._process.communicate()

    def _word(self):
        data = self._process.stdout.read(8)
        assert data, f"the host ended with {self._process.wait()}"
        return struct.unpack("q", data)[0]

    def _bytes(self):
        return self._process.stdout.read(self._word())

    def _tensor(self):
        dtype, shape, data = DTYPES[self._word()], self._bytes(), self._bytes()
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0)
        return flat.to(dtype).reshape(struct.unpack(f"{len(shape) // 8}q", shape))

    def _send(self, *words, data=b""):
        self._process.stdin.write(struct.pack(f"{len(words)}q", *words) + data)
        self._process.stdin.flush()

    def reset(self):
        self._send(0)

    def seed(self, seed):
        self._send(1, seed)

    def __call__(self, *inputs, **sizes):
        """Returns the outputs as a list, and leaves the inputs as they are after it in `inputs`."""
        self._send(2, *(sizes[name] for name in self.sizes), len(inputs))
        for value in inputs:
            tensor = torch.tensor(value, dtype=torch.float64) if type(value) is float else value
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
            data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
            self._send(len(data), data=data)
        status, message = self._word(), self._bytes().decode(errors="replace")
        if status != SUCCESS:
            raise Failed(status, message)
        self.inputs = [self._tensor() for _ in range(self._word())]
        return [self._tensor() for _ in range(self._word())]
