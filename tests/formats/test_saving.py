"""Saving a graph, or a command's output, never loses another file."""

import os
import pickle
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fuseline
from support import COMMAND, assert_same_values, command, sample

X = torch.ones(2, 8)


def save_linear(path):
    layer = nn.Linear(8, 8).requires_grad_(False)
    fuseline.capture(layer, (X,)).save(path)
    return layer(X)


def strip_marks(text, weights, new_weights):
    """Makes the two files as a release wrote them that marked neither."""
    lines = text.read_text().splitlines(keepends=True)
    text.write_text("".join([lines[0], *lines[2:]]))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.unlink()
    save_file(tensors, new_weights)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("has_earlier_graph", [False, True])
def test_a_checkpoint_beside_the_graph_is_kept(tmp_path, has_earlier_graph):
    if has_earlier_graph:
        save_linear(tmp_path / "model.ir")
    save_file(nn.Linear(8, 8).state_dict(), tmp_path / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(fuseline.InvalidProgram, match="would overwrite .*model.safetensors"):
        save_linear(tmp_path / "model.ir")
    assert contents(tmp_path) == before

    fuseline.capture(torch.neg, (X,)).save(tmp_path / "model.ir")
    assert contents(tmp_path)["model.safetensors"] == before["model.safetensors"]


def test_graphs_of_one_stem_have_their_own_weights(tmp_path):
    wanted = {name: save_linear(tmp_path / name) for name in ("net.v1", "net.v2", "net.ir")}
    with pytest.raises(fuseline.InvalidProgram, match="would overwrite"):
        save_linear(tmp_path / "net")
    for name, want in wanted.items():
        assert_same_values(fuseline.compile(tmp_path / name)(X), want)


def test_a_graph_replaces_its_own_weights(tmp_path):
    save_linear(tmp_path / "a.ir")
    (tmp_path / "a.ir").unlink()
    want = save_linear(tmp_path / "a.ir")
    for extension in ("ir", "safetensors"):
        (tmp_path / f"a.{extension}").rename(tmp_path / f"b.{extension}")
    assert_same_values(fuseline.compile(tmp_path / "b.ir")(X), want)
    want = save_linear(tmp_path / "b.ir")
    assert_same_values(fuseline.compile(tmp_path / "b.ir")(X), want)
    fuseline.capture(torch.neg, (X,)).save(tmp_path / "b.ir")
    assert_same_values(fuseline.compile(tmp_path / "b.ir")(X), -X)
    assert sorted(contents(tmp_path)) == ["b.ir", "b.safetensors"]  # A backup may need them.


def test_files_without_marks_open_and_can_be_saved_over(tmp_path):
    want = save_linear(tmp_path / "net.v1")
    strip_marks(tmp_path / "net.v1", tmp_path / "net.v1.safetensors", tmp_path / "net.safetensors")
    assert_same_values(fuseline.compile(tmp_path / "net.v1")(X), want)

    save_linear(tmp_path / "m.ir")
    strip_marks(tmp_path / "m.ir", tmp_path / "m.safetensors", tmp_path / "m.safetensors")
    want = save_linear(tmp_path / "m.ir")
    assert_same_values(fuseline.compile(tmp_path / "m.ir")(X), want)


@pytest.mark.parametrize(
    "words",
    [
        "run m.ir --output m.safetensors",
        "run m.ir --output ./m.ir",
        "run m.ir --inputs in.safetensors --output in.safetensors",
        "opt m.ir --stage plan -o m.ir",
        "opt m.ir --dot -o m.safetensors",
        "opt m.ir --reproducer m.ir",
        "explain m.ir -o m.safetensors",
    ],
)
def test_a_command_refuses_to_write_over_its_input(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    save_linear("m.ir")
    save_file({"input": X}, "in.safetensors")
    before = contents(tmp_path)
    assert "would be lost" in command(*words.split(), status=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["m.opt", "m.ir"])
def test_opt_leaves_a_graph_that_loads(tmp_path, output):
    weight = sample(8, 8)
    fuseline.capture(lambda x: x @ (weight * 2), (X,)).save(tmp_path / "m.ir")
    command("opt", tmp_path / "m.ir", "-o", tmp_path / output)
    for name in "m.ir", output:
        assert_same_values(fuseline.compile(tmp_path / name)(X), X @ (weight * 2))


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    save_linear(tmp_path / "m.ir")
    for path in tmp_path.iterdir():
        path.chmod(mode)
    save_linear(tmp_path / "m.ir")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode, mode]


def test_names_outside_ascii_survive(tmp_path):
    graph = fuseline.capture(lambda größe, 幅: größe - 2 * 幅, (X, X))
    graph.save(tmp_path / "m.ir")
    assert "%größe" in (tmp_path / "m.ir").read_text(encoding="utf-8")
    for source in tmp_path / "m.ir", pickle.loads(pickle.dumps(graph)):
        assert_same_values(fuseline.compile(source)(幅=X, größe=X), -X)


def test_a_name_that_is_not_utf_8_is_mended(tmp_path):
    (tmp_path / "m.ir").write_bytes(b"graph(%gr\xc3_\xc3_e : Tensor):\n  return (%gr\xc3_\xc3_e)\n")
    assert fuseline.load(tmp_path / "m.ir").inputs[0].name == "gr____e"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_build_leaves_nothing_behind(tmp_path, number):
    save_linear(tmp_path / "m.ir")
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "cc.sh").write_text('touch "$TMPDIR/started"; sleep 100')
    build = subprocess.Popen(
        [COMMAND, "build", "m.ir", "-o", "out"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(scratch), "CC": "sh cc.sh"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while build.poll() is None and not list(scratch.glob("*/started")):
        time.sleep(0.01)
    build.send_signal(number)
    assert build.wait(timeout=30) == -number
    assert not list(scratch.iterdir())
    assert not (tmp_path / "out").exists()
