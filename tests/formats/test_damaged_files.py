"""Files that are damaged, hostile or of another kind, and machines without memory or disk."""

import io
import json
import os
import pickle
import struct
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import fuseline
from exporting import entries_of, pack, save, with_field
from support import COMMAND, assert_same, sample

MODEL, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
META, NODE = "config/weight/tensor_meta/", "graph_module/graph/nodes/0/"


def refusal(*words, limit="-v 1000000"):
    """The message of a command that must fail under the shell's limit, by default 1 GB."""
    line = ["bash", "-c", f'ulimit {limit} && exec "$@"', "bash", COMMAND, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", timeout=60)
    assert done.returncode == 1, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "model.pt2"
    return save(path, nn.Linear(3, 2), sample(4, 3), dynamic_shapes=({0: Dim("n")},))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


def test_a_cut_or_a_changed_byte_is_refused_or_changes_nothing(archive, path):
    def contents():
        graph = fuseline.load(path)
        return str(graph), fuseline.interpret(graph, torch.eye(3)).tolist()

    whole = archive.read_bytes()
    path.write_bytes(whole)
    want, refused = contents(), 0
    for at in range(0, len(whole), 29):
        path.write_bytes(whole[:at])
        with pytest.raises(fuseline.InvalidProgram, match="model.pt2: .*damaged"):
            fuseline.load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        try:
            assert contents() == want
        except (fuseline.InvalidProgram, fuseline.Unsupported):
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("entry", "keys", "value", "message"),
    [
        (WEIGHTS, META + "sizes", [{"as_int": 2**62}] * 2, "too large"),
        (WEIGHTS, META + "sizes/0/as_int", -2, "negative"),
        (WEIGHTS, META + "sizes/0/as_int", 2**64 - 1, "64-bit integer"),
        (WEIGHTS, META + "sizes/0/as_int", 1, r"stored as Float\(1, 3\)"),
        (WEIGHTS, META + "strides/0/as_int", 2**62, "cannot have the strides"),
        (WEIGHTS, META + "storage_offset/as_int", 1, "outside the 24 bytes"),
        (WEIGHTS, META + "storage_offset/as_int", -(2**63), "outside the 24 bytes"),
        (WEIGHTS, META + "dtype", 9, "ComplexHalf is not supported"),
        (WEIGHTS, "config/weight/path_name", "../../../x", "lacks model/data/weights/../"),
        (WEIGHTS, "config/weight/use_pickle", True, "unpickles nothing"),
        (WEIGHTS, "config", {}, "lacks the weight 'weight'"),
        (MODEL, NODE + "inputs/0/arg", {"as_tensor": {"name": "z"}}, "'z' is used before"),
        (MODEL, NODE + "inputs/0/arg", {"as_novelty": 1}, "'as_novelty' is not supported"),
        (MODEL, NODE + "inputs", [], "lacks its argument 'input'"),
        (MODEL, NODE + "target", 7, "JSON is damaged"),
        (MODEL, "graph_module/signature/input_specs", [], "do not match"),
        (MODEL, "guards_code", ["(" * 100_000], "nested more than 200"),
        (MODEL, "guards_code", ["exit(3)"], "uses exit cannot be checked"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_an_altered_archive_is_refused(archive, path, entry, keys, value, message):
    pack(path, with_field(entries_of(archive), entry, keys, value))
    with pytest.raises((fuseline.InvalidProgram, fuseline.Unsupported), match=message):
        fuseline.load(path)


def test_deep_and_wide_json_is_refused(archive, path):
    for text, message in (b"[" * 10**6, "nested too deep"), (b"[" + b"0," * 2**23, "values"):
        pack(path, {**entries_of(archive), MODEL: text})
        assert message in refusal("run", path)


@pytest.mark.parametrize(
    ("entry", "claimed", "message"),
    [
        (MODEL, 2**32 - 2, "more than the limit"),
        ("data/weights/weight_0", 2**32 - 2, "unpacks to more than the limit"),
        ("data/weights/weight_0", 24, "longer than the archive says"),
    ],
)
def test_a_zip_bomb_is_refused_whatever_it_claims(archive, path, entry, claimed, message):
    entries = entries_of(archive)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bomb:
        for name, contents in {**entries, entry: bytes(2**21)}.items():
            bomb.writestr(f"model/{name}", contents)
        bomb.getinfo(f"model/{entry}").file_size = claimed
    assert message in refusal("run", path)


def test_other_files_are_named_with_the_way_to_convert_them(archive, tmp_path):
    module, file = nn.Linear(2, 2), tmp_path / "file"
    old = {**entries_of(archive), "data/weights/model.pt": b""}
    writers = {
        "checkpoint from torch.save": lambda: torch.save(module.state_dict(), file),
        "pickled checkpoint": lambda: file.write_bytes(pickle.dumps({"epoch": 1}, 2)),
        "safetensors checkpoint": lambda: safetensors.torch.save_file(module.state_dict(), file),
        "older PyTorch": lambda: pack(file, old),
    }
    for kind, write in writers.items():
        write()
        message = refusal("run", file)
        assert kind in message and "torch.export.save(" in message


def tensors_file(data_bytes=48, length=None, **fields):
    entry = {"dtype": "F32", "shape": [4, 3], "data_offsets": [0, 48]}
    header = json.dumps({"input": entry | fields.pop("input", {}), **fields}).encode()
    return struct.pack("<Q", length or len(header)) + header + bytes(data_bytes)


def array_file(header, version=1):
    length = struct.pack("<H" if version == 1 else "<I", len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + length + header.encode() + bytes(48)


def shaped(shape, descr="'<f4'"):
    return array_file(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "too short"),
        (tensors_file(length=2**64 - 1), "cut short"),
        (tensors_file(47), "outside the file"),
        (tensors_file(49), "1 bytes after its last tensor"),
        (tensors_file(input={"data_offsets": [-48, 0]}), "outside the file"),
        (tensors_file(input={"shape": [2**32, 2**32]}), "too large"),
        (tensors_file(input={"shape": [4.5, 3]}), "4.5 where a 64-bit integer belongs"),
        (tensors_file(input={"shape": [4, 4]}), "do not suit its shape"),
        (tensors_file(b={"dtype": "U8", "shape": [1], "data_offsets": [4, 5]}), "overlap"),
        (struct.pack("<Q", 10**5) + b"[" * 10**5, "nested too deep"),
        (shaped((4, 4)), "cut short"),
        (shaped((2**40, 2**40)), "too large"),
        (shaped((-4, -3)), "negative"),
        (shaped((4, 3), "'|O'"), "'|O' is not supported"),
        (shaped("(" * 9999), "nested more than 200"),
        (array_file("{'descr': '<f4'}"), "lacks 'fortran_order'"),
        (array_file(" " * 2**17, version=2), "header has more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_input_is_refused(archive, tmp_path, contents, message):
    file = tmp_path / "x"
    file.write_bytes(contents)
    words = ["--input", f"input={file}"] if b"NUMPY" in contents else ["--inputs", file]
    printed = refusal("run", archive, *words)
    assert f"{file}: " in printed and message in printed


def test_inputs_and_outputs_may_be_pipes(archive, tmp_path):
    x, stream = sample(5, 3), io.BytesIO()
    np.lib.format.write_array(stream, np.asfortranarray(x.numpy(), ">f4"), version=(3, 0))
    os.mkfifo(tmp_path / "out")
    reader = os.open(tmp_path / "out", os.O_RDONLY | os.O_NONBLOCK)
    words = [COMMAND, "run", archive, "--input", "input=/dev/stdin", "--output", tmp_path / "out"]
    subprocess.run(words, input=stream.getvalue(), check=True, capture_output=True)
    with open(reader, "rb") as pipe:
        assert_same(safetensors.torch.load(pipe.read())["output0"], fuseline.compile(archive)(x))


def test_a_lack_of_memory_or_disk_leaves_the_earlier_output(archive, tmp_path):
    output = tmp_path / "result"
    output.write_text("earlier")
    words = ["run", archive, "--output", output]
    assert "out of memory" in refusal(*words, "--size", 10**9)
    assert "cannot write" in refusal(*words, "--size", 1000, limit="-f 1")
    assert "cannot write" in refusal(
        "explain", archive, "-o", output, "--seconds", 0.001, limit="-f 1"
    )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
