"""The minifier's workers, commands, output folder and scripts, and `fuseline minify`."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import fuseline
from fuseline._core import Case
from minifying import has, haystack, kinds, run_script, sin_becomes_cos
from support import COMMAND, DTYPES, ROOT, assert_same, cases, function_of, sample

AWKWARD = 'it\'s a "folder" $(false) é'


def python(source, *arguments):
    """Runs a script that never imports PyTorch, so that its workers start quickly."""
    start = "import os, sys, time, numpy, fuseline\ngraph = fuseline.load(sys.argv[1])\n"
    start += "inputs = [numpy.ones((64, 64), 'f')] * 2\n"
    return subprocess.Popen(
        [sys.executable, "-c", start + source, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT / "python")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def command(*words, status=0):
    done = subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / AWKWARD


@pytest.fixture
def path(tmp_path):
    haystack(12)[0].save(tmp_path / f"{AWKWARD}.ir")
    return tmp_path / f"{AWKWARD}.ir"


def test_crash_is_told_from_other_crashes(tmp_path):
    torch.ones(1 << 20).exp().sum()  # A plain fork could hang after this.

    def crashes(graph, inputs):
        (tmp_path / str(os.getpid())).touch(exist_ok=False)
        torch.ones(1 << 20).exp().sum()
        os.kill(os.getpid(), signal.SIGTERM if "aten::atan2" in kinds(graph) else signal.SIGKILL)

    result = fuseline.minify(*haystack(30), crashes, isolate=True, jobs=2)
    assert kinds(result.graph) == ["aten::atan2"] and result.failure == "crash: Terminated"
    assert len(list(tmp_path.iterdir())) == result.queries


def test_hang(path):
    source = "hangs = lambda graph, inputs: 'atan2' in str(graph) and time.sleep(1000)\n"
    source += "result = fuseline.minify(graph, inputs, hangs, timeout=1)\n"
    output, errors = python(source + "print(result.failure, result.graph)", path).communicate()
    assert output.startswith("hang") and output.count("aten::") == output.count("atan2") == 1, (
        errors
    )


def test_jobs_run_at_once(path, tmp_path):
    source = """
def fails(graph, inputs, folder=sys.argv[2]):
    open(mine := f"{folder}/{os.getpid()}.busy", "w").close()
    time.sleep(0.1)
    open(f"{folder}/saw{sum(name.endswith('.busy') for name in os.listdir(folder))}", "w").close()
    os.remove(mine)
    return "atan2" in str(graph)
print(fuseline.minify(graph, inputs, fails, jobs=3).graph)"""
    output, errors = python(source, path, tmp_path).communicate()
    assert output.count("aten::") == output.count("atan2") == 1, errors
    assert (tmp_path / "saw3").exists() and not (tmp_path / "saw4").exists()


def test_test_that_cannot_travel():
    lock = threading.Lock()
    with pytest.raises(fuseline.InvalidProgram, match="cannot be sent to a worker"):
        fuseline.minify(*haystack(2), lambda graph, inputs: lock.locked(), isolate=True)


def test_ctrl_c_loses_nothing_and_leaves_no_worker(path, folder, tmp_path):
    source = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
def fails(graph, inputs, mark=sys.argv[3]):
    if str(graph).count("aten::") < 6:
        open(mark + "~", "w").write(str(os.getpid()))
        os.rename(mark + "~", mark)
        time.sleep(1000)
    return "atan2" in str(graph)
fuseline.minify(graph, inputs, fails, isolate=True, output=sys.argv[2])"""
    process = python(source, path, folder, tmp_path / "stuck")
    wait_for(tmp_path / "stuck")
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    assert not os.path.exists(f"/proc/{(tmp_path / 'stuck').read_text()}")

    best = fuseline.load(folder / "minified.ir")
    assert "aten::atan2" in kinds(best) and len(kinds(best)) < 24
    resumed = fuseline.minify(best, folder / "minified.inputs.safetensors", has("aten::atan2"))
    assert kinds(resumed.graph) == ["aten::atan2"]
    run_script(folder)


def test_output_folder(folder):
    x = sample(5, 7)
    graph = fuseline.capture(lambda x: torch.nn.functional.linear(x, torch.eye(7)).sin(), [x])
    result = fuseline.minify(graph, [x], passes=[sin_becomes_cos], output=folder)
    assert sorted(os.listdir(folder)) == ["minified.inputs.safetensors", "minified.ir", "repro.py"]
    assert (
        result.script == folder / "repro.py" and "import fuseline" not in result.script.read_text()
    )
    assert_same(run_script(folder), fuseline.interpret(result.graph, *result.inputs))
    inputs = folder / "minified.inputs.safetensors"
    assert "Float(1, 1) = [0]" in command("run", folder / "minified.ir", "--inputs", inputs)


def as_python(graph, inputs):
    scope = {"torch": torch, "inf": torch.inf, "nan": torch.nan}
    exec(Case(graph, tuple(inputs)).to_python(), scope)
    return scope


@cases("""
    torch.add(x, x.t().t(), alpha=3).div(2, rounding_mode="floor")
    x.to(torch.float16).sum(1, dtype=torch.float64), torch.full((2,), -INF), x[1:, ::2]
    F.layer_norm(x, [6], None, x[0]), F.gelu(x, approximate="tanh"), x.max(1), x.split(2)[1]
    x.t().contiguous(), x.clone(memory_format=torch.contiguous_format), x[torch.tensor([2, 0])]
    x.clone().mul_(2).masked_fill(x > 0, NAN), torch.cat([x, x]).std(0, correction=0)
    F.conv1d(x[None], torch.ones(2, 4, 3)), x.sort(stable=True), F.mse_loss(x, x.sin())
    x.double() + torch.arange(6, dtype=torch.int16), torch.zeros_like(x, dtype=torch.bool)
""")
def test_script_computes_what_the_graph_does(line):
    function, x = function_of(line, ["x"]), sample(4, 6)
    script = as_python(fuseline.capture(function, [x]), [x])
    assert_same(script["forward"](*script["make_inputs"]()), function(x))


def test_script_has_branches_loops_and_any_names():
    graph = fuseline.parse(r"""graph(%lambda : Tensor, %torch : int, %1.x : str):
        %true : bool = prim::Constant[value=1]()
        %two : int = prim::Constant[value=2]()
        %text : str = prim::Constant[value="\"\"\"\n{0} é \\"]()
        %all : Tensor[] = prim::ListConstruct()
        %y : Tensor = prim::Loop(%torch, %true, %lambda)
          block0(%in : int, %a : Tensor):
            %small : bool = aten::lt(%in, %two)
            %b : Tensor = prim::If(%small)
              block0():
                %c : Tensor = aten::mul(%a, %two)
                -> (%c)
              block1():
                -> (%a)
            %same : Tensor[] = aten::append(%all, %b)
            -> (%small, %b)
        %z : Tensor = aten::cat(%all)
        return (%z, %text, %1.x)""")
    inputs = [sample(2), 5, "'\"); raise SystemExit #"]
    script = as_python(graph, inputs)
    got, want = script["forward"](*script["make_inputs"]()), fuseline.interpret(graph, *inputs)
    assert got[0].equal(want[0]) and len(got[0]) == 6 and got[1:] == want[1:]


def test_inputs_survive_files_and_scripts(tmp_path):
    memory = sample(50, 40)
    tensors = [memory.t(), memory[1:, ::3], sample(3).expand(2, 3), sample(0, 2), sample()]
    tensors += [sample(3, dtype=dtype) for dtype in DTYPES] + [torch.tensor([torch.nan, -0.0])]
    others = [3, -2.5, True, None, "é\n", [1, 2], [], (4, None), [None, 5]]
    graph = fuseline.Graph()
    numbers = ["int", "float", "bool"]
    for kind in ["Tensor[]", *numbers, "Tensor?", "str", "int[]", "int[]", "Any", "int?[]"]:
        graph.add_input("x", kind)

    ir, stored = Case(graph, (tensors, *others)).save(tmp_path)
    loaded = Case.load(fuseline.load(ir), stored).inputs(None)
    for got, *rest in loaded, as_python(graph, [tensors, *others])["make_inputs"]():
        assert rest == others and got[1].data_ptr() - got[0].data_ptr() == 160
        for ours, theirs in zip(got, tensors, strict=True):
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True
            )


def test_shell_command_from_python(path):
    result = fuseline.minify(path, [np.ones((64, 64), "f")] * 2, command="grep -q atan2")
    assert kinds(result.graph) == ["aten::atan2"]


def test_command_with_a_test_of_its_own(path, folder):
    test = 'test -s "$2" && grep -q atan2 "$1" || { grep -c aten:: "$1" | grep -qx 3 && sleep 99; }'
    options = ["--jobs", 2, "--timeout", 2, "-o", folder, "--python", ""]
    assert "1 of 24 operators are left" in command("minify", path, "--test", test, *options)
    assert kinds(fuseline.load(folder / "minified.ir")) == ["aten::atan2"]
    assert run_script(folder).shape == (1, 1)


def test_command_finds_the_first_nan(tmp_path, folder):
    x = sample(6, 5)
    fuseline.capture(lambda x: (x - 2).log().nan_to_num().sum(), [x]).save(tmp_path / "a.ir")
    printed = command(
        "minify", tmp_path / "a.ir", "--fails", "nan", "-o", folder, "--python", sys.executable
    )
    assert "the first NaN comes from aten::log" in printed and "was tested by running it" in printed


def test_command_names_the_pass(path, folder):
    printed = command(
        "minify", path, "--passes", "cse,remove_output=0", "-o", folder, "--python", ""
    )
    assert "the fault first shows in: remove_output=0" in printed


def test_command_reduces_a_hang(tmp_path, folder):
    (tmp_path / "a.ir").write_text("""graph(%x : Float(3)):
        %most : int = prim::Constant[value=9223372036854775807]()
        %true : bool = prim::Constant[value=1]()
        %y : Tensor = prim::Loop(%most, %true, %x)
          block0(%i : int, %a : Tensor):
            %b : Tensor = aten::sin(%a)
            -> (%true, %b)
        return (%y)""")
    options = ["--fails", "hang", "--timeout", 0.7, "-o", folder, "--python", ""]
    assert "hang: " in command("minify", tmp_path / "a.ir", *options)
    assert kinds(fuseline.load(folder / "minified.ir")) == ["prim::Loop"]


def test_command_shows_progress_and_survives_ctrl_c(path, folder, tmp_path):
    test = 'test $(grep -c aten:: "$1") -lt 6 && touch stuck && sleep 999; grep -q atan2 "$1"'
    ours, theirs = pty.openpty()
    words = [COMMAND, "minify", path, "--test", test, "-o", folder]
    process = subprocess.Popen(words, stderr=theirs, cwd=tmp_path)
    wait_for(tmp_path / "stuck")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert b"minify: 24 operators, 8192 elements" in os.read(ours, 4096)
    assert 6 <= len(kinds(fuseline.load(folder / "minified.ir"))) < 24
    os.close(ours)
    os.close(theirs)


def test_command_refuses(path, folder):
    for symptom in "mismatch", "exception", "crash":
        assert "does not fail" in command(
            "minify", path, "--fails", symptom, "-o", folder, status=1
        )
    assert "cannot run" in command("minify", path, "--test", "./missing", "-o", folder, status=1)
    assert "there is no test" in command("minify", path, "--fails", "slow", status=2)
    command("minify", path, "--fails", "nan", "--test", "true", status=2)
    assert not folder.exists()
