"""The command maps a graph's weights; the library copies them."""

import json
import os
import re
import struct
import subprocess

import pytest
import safetensors.torch
import torch
from torch import nn

import exporting
import fuseline
from support import COMMAND, assert_same, command, run_python, sample


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256).requires_grad_(False)
        self.register_buffer("total", sample(128, 256))

    def forward(self, x):
        return self.total.add_(self.layer(x)) * 2


@pytest.fixture
def saved(tmp_path):
    module, x = Counting(), sample(128, 256)
    fuseline.capture(module, (x,)).save(tmp_path / "model.ir")
    return tmp_path / "model.ir", tmp_path / "model.safetensors", x, module(x)


@pytest.mark.parametrize("misalignment", [0, 1])
def test_state_is_written_beside_the_file(saved, tmp_path, misalignment):
    path, weights, x, want = saved
    contents = weights.read_bytes()
    end = 8 + struct.unpack_from("Q", contents)[0]
    header = contents[8:end] + b" " * misalignment
    assert "total" in json.loads(header)
    contents = struct.pack("Q", len(header)) + header + contents[end:]
    weights.write_bytes(contents)

    safetensors.torch.save_file({"x": x}, tmp_path / "in")
    output = command("run", path, "--inputs", tmp_path / "in", "--output", tmp_path / "out")
    assert 1 <= int(re.search(r"(\d+) bytes of weights", output)[1]) / (385 * 256 * 4) < 1.2
    assert_same(safetensors.torch.load_file(tmp_path / "out")["output0"], want)
    assert weights.read_bytes() == contents


def test_a_loaded_graph_outlives_its_file(saved):
    path, weights, x, want = saved
    graph = fuseline.load(path)
    weights.write_bytes(b"")
    assert_same(fuseline.compile(graph)(x), want)


def test_a_file_that_is_cut_short_in_use_is_an_error(saved, tmp_path):
    path, weights, x, _ = saved
    os.mkfifo(tmp_path / "in")
    words = [COMMAND, "run", path, "--inputs", tmp_path / "in", "--check"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        with open(tmp_path / "in", "wb") as pipe:  # It opens once the graph is loaded.
            weights.write_bytes(b"")
            pipe.write(safetensors.torch.save({"x": x}))
        assert "cut short" in process.stderr.read()
    assert process.returncode == 1


@pytest.mark.parametrize("name", ["model.ir", "model.pt2"])
def test_a_run_holds_its_weights_once(tmp_path, name):
    def peak(layers):
        module = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
        if name.endswith(".pt2"):
            exporting.save(tmp_path / name, module, torch.ones(1, 1024))
        else:
            fuseline.capture(module, (torch.ones(1, 1024),)).save(tmp_path / name)
        # A child's peak starts at its parent's, so the parent must be small.
        code = f"""
import resource, subprocess
subprocess.run(["{COMMAND}", "run", "{tmp_path / name}"], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""
        return int(run_python(code))

    assert peak(25) - peak(1) < 1.3 * 24 * 4 * 1024**2
