"""Times pretrained models in 8 and 16 bits beside the int8 peers, and measures what each loses.

An error is the distance from eager's float32 result over its length, on calls that no peer has
calibrated on. Agreement is that of the top class, or the least cosine of mean embeddings.

usage: precision.py [NAME ...] [--threads 2]
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import fuseline
from engines import Setup, onnx_file
from pretrained import MODELS, Calls
from race import BURST_SECONDS, ROUNDS, burst, settle
from results import Cell, Table

CALIBRATION_CALLS = 16
Runner = Callable[..., object]


def feed(names: list[str], inputs: tuple[Tensor, ...]) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in zip(names, inputs, strict=True)}


def is_convolutional(module: nn.Module) -> bool:
    return sum(isinstance(layer, nn.Conv2d) for layer in module.modules()) > 4


def onnxruntime_int8(setup: Setup, calls: Calls) -> Runner:
    """As its manual advises: dynamic for transformers, static for CNNs, 7 bits without VNNI."""
    import onnx
    import onnxruntime as ort
    from onnxruntime import quantization

    model = onnx.load(onnx_file(setup))
    del model.graph.value_info[:]
    names, path = [value.name for value in model.graph.input], f"{setup.scratch}/int8.onnx"
    settings = {
        "per_channel": True,
        "reduce_range": "vnni" not in Path("/proc/cpuinfo").read_text(),
    }
    if is_convolutional(setup.module):
        feeds = (feed(names, call) for call in calls)
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, reader, activation_type=unsigned, **settings)
    else:
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], **settings)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.threads, 3
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, feed(names, inputs))[0]


def openvino_int8(setup: Setup, calls: Calls) -> Runner:
    import nncf
    import openvino as ov

    model = ov.Core().read_model(onnx_file(setup))
    names = [slot.any_name for slot in model.inputs]
    data = nncf.Dataset([feed(names, call) for call in calls])
    kind = None if is_convolutional(setup.module) else nncf.ModelType.TRANSFORMER
    model = nncf.quantize(model, data, model_type=kind, subset_size=len(calls))
    config = {"INFERENCE_NUM_THREADS": setup.threads, "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(model, "CPU", config).create_infer_request()
    return lambda *inputs: request.infer(
        [x.numpy() for x in inputs], share_inputs=True, share_outputs=True
    )[0]


def at_precision(precision: str | None, setup: Setup, _: Calls) -> Runner:
    return fuseline.compile(
        setup.module, setup.inputs, precision=precision, threads=setup.threads, strict=True
    )


PEERS = {"ONNX Runtime int8": onnxruntime_int8, "OpenVINO int8": openvino_int8}
ENGINES = PEERS | {
    "Float32": partial(at_precision, None),
    '`"bfloat16"`': partial(at_precision, "bfloat16"),
    '`"int8"`': partial(at_precision, "int8"),
}


def agreement(got: Tensor, want: Tensor) -> str:
    if want.dim() == 2:
        return f"{int((got.argmax(1) == want.argmax(1)).sum())} of {len(want)}"
    return f"{torch.cosine_similarity(got.mean(1), want.mean(1)).min():.4f}"


def race(name: str, threads: int, scratch: str) -> tuple[dict[str, Cell], dict[str, Cell]]:
    """The model's rows in the table of times, and in that of errors."""
    module, calls = MODELS[name]()
    setup = Setup(module.eval().requires_grad_(False), calls[0], threads, scratch)
    tests = calls[CALIBRATION_CALLS:]
    want = torch.cat([module(*call) for call in tests]).double()

    runners, errors, times = {}, {}, {}
    for engine, make in ENGINES.items():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            runners[engine] = run = make(setup, calls[:CALIBRATION_CALLS])
        got = torch.cat([torch.as_tensor(run(*call)).double() for call in tests])
        errors[engine] = float((got - want).norm() / want.norm())
    for _ in range(ROUNDS):
        for engine, run in runners.items():
            settle()
            times.setdefault(engine, []).append(burst(partial(run, *tests[0]), BURST_SECONDS))

    ms = {engine: statistics.median(samples) * 1e3 for engine, samples in times.items()}
    lead = min(ms[peer] for peer in PEERS) / ms['`"int8"`']
    del errors["Float32"]
    return {**ms, "Lead": lead}, {**errors, "Agreement": agreement(got, want)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--threads", default=2, type=int)
    args = parser.parse_args()
    peers = "onnxruntime", "openvino"
    errors = {}
    with Table("precision", "ms a call", peers) as table:
        for name in args.which or MODELS:
            with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
                times, errors[name] = race(name, args.threads, scratch)
            table.add(f"`{name}`", times)
    with Table("precision errors", "Error", peers) as table:
        for name, cells in errors.items():
            table.add(f"`{name}`", cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
