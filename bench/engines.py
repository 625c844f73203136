"""The ways to run a workload. Each takes a `Setup`, and returns a call without arguments."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass

import torch

Call = Callable[[], object]


@dataclass
class Setup:
    module: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    threads: int
    scratch: str
    compile_seconds: float = 0.0  # Fuseline's own share, which its engine fills in.
    onnx_path: str = ""  # Once the module has been exported.


def eager(setup: Setup) -> Call:
    module, inputs = setup.module, setup.inputs
    return lambda: module(*inputs)


def torchscript(setup: Setup) -> Call:
    inputs = setup.inputs
    traced = torch.jit.optimize_for_inference(
        torch.jit.trace(setup.module, inputs, check_trace=False)
    )
    return lambda: traced(*inputs)


def inductor(setup: Setup) -> Call:
    from torch._inductor.cpu_vec_isa import valid_vec_isa_list

    # Where its probe fails to load, Inductor silently emits scalar code, and is no fair peer.
    assert valid_vec_isa_list(), "Inductor found no vector instruction set"
    torch._dynamo.reset()
    compiled, inputs = torch.compile(setup.module, dynamic=False), setup.inputs
    return lambda: compiled(*inputs)


def onnx_file(setup: Setup) -> str:
    if not setup.onnx_path:
        path = f"{setup.scratch}/model.onnx"
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(setup.module, setup.inputs, path, dynamo=True)
        setup.onnx_path = path
    return setup.onnx_path


def onnxruntime(setup: Setup) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.threads, 3
    session = ort.InferenceSession(onnx_file(setup), options, ["CPUExecutionProvider"])
    feed = {
        slot.name: value.numpy()
        for slot, value in zip(session.get_inputs(), setup.inputs, strict=True)
    }
    return lambda: session.run(None, feed)


def openvino(setup: Setup) -> Call:
    import openvino as ov

    config = {
        "INFERENCE_NUM_THREADS": setup.threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = ov.Core().compile_model(onnx_file(setup), "CPU", config).create_infer_request()
    feed = [value.numpy() for value in setup.inputs]
    return lambda: list(request.infer(feed, share_inputs=True, share_outputs=True).values())


def fuseline(setup: Setup) -> Call:
    import fuseline as library

    inputs = setup.inputs
    program = library.compile(setup.module, inputs, threads=setup.threads, strict=True)
    setup.compile_seconds = program.stats.compile_seconds
    return lambda: program(*inputs)


ENGINES = {
    engine.__name__: engine
    for engine in (eager, torchscript, inductor, onnxruntime, openvino, fuseline)
}
NAMES = "Eager", "TorchScript", "Inductor", "ONNX Runtime", "OpenVINO", "Fuseline"
TITLES = dict(zip(ENGINES, NAMES, strict=True))
