"""Runs the node tests of the `onnx` package, and counts those that pass, are refused, or are wrong.

usage: onnx_nodes.py [PATTERN] [--form declared|dynamic|constant] [--verbose]
"""

import argparse
import collections
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import fuseline

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
from results import Table

# As given; with all sizes of the floats unknown; and with the inputs but the first as weights.
FORMS = ("declared", "dynamic", "constant")

# Its expected values have each step of a softmax rounded to float16, and ours is rounded once.
ROUNDED_OTHERWISE = {"test_attention_4d_causal_fp16_expanded"}

FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}
INTEGERS = {getattr(TensorProto, name) for name in ("UINT8", "INT8", "INT16", "INT32", "INT64")}
DTYPES = FLOATS | INTEGERS | {TensorProto.BOOL}


def dtype_within(type_: onnx.TypeProto) -> int:
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return dtype_within(getattr(type_, kind).elem_type)
    return type_.tensor_type.elem_type


def cases() -> Iterator[Any]:
    """The tests whose dtypes Fuseline has, but for those that compare random numbers."""
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)
    for case in everything:
        graph = case.model.graph
        has_dtypes = all(dtype_within(x.type) in DTYPES for x in [*graph.input, *graph.output])
        if has_dtypes and not any("Random" in node.op_type for node in graph.node):
            yield case


def as_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [as_arrays(item) for item in value]
    if value is None:
        return None
    is_stored = isinstance(value, TensorProto)
    return np.asarray(numpy_helper.to_array(value) if is_stored else value).copy()


def as_tensors(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return None if value is None else [as_tensors(item) for item in value]
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def in_form(case: Any, form: str) -> tuple[onnx.ModelProto, list[Any], list[Any]]:
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    inputs, expected = (as_arrays(values) for values in case.data_sets[0])
    if form == "constant" and all(isinstance(x, np.ndarray) for x in inputs):
        for declared, array in zip(graph.input[1:], inputs[1:], strict=True):
            graph.initializer.append(numpy_helper.from_array(array, declared.name))
        inputs = inputs[:1]
    if form == "dynamic":
        for tensor in (x.type.tensor_type for x in graph.input):
            for dimension in tensor.shape.dim if tensor.elem_type in FLOATS else ():
                dimension.Clear()

        # The shape of an output has the rank that the reader believes it to have.
        del graph.value_info[:]
        for output, array in list(zip(graph.output, expected, strict=True)):
            if isinstance(array, np.ndarray):
                output.type.tensor_type.ClearField("shape")
                name = f"shape of {output.name}"
                graph.node.append(helper.make_node("Shape", [output.name], [name]))
                graph.output.add(name=name)
                expected.append(np.array(array.shape, np.int64))
        if not any(entry.domain == "" for entry in model.opset_import):
            model.opset_import.add(version=13)
    return model, as_tensors(inputs), as_tensors(expected)


def check_close(got: Any, expected: Any, case: Any) -> None:
    if isinstance(expected, list):
        for one, wanted in zip(got, expected, strict=True):
            check_close(one, wanted, case)
    elif expected is None or not expected.is_floating_point():
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    else:
        # ONNX's own runner allows bfloat16 this much.
        rtol = max(case.rtol, 2**-6) if expected.dtype == torch.bfloat16 else case.rtol
        torch.testing.assert_close(got, expected, rtol=rtol, atol=case.atol, equal_nan=True)


def is_passed_by_reference(case: Any) -> bool:
    """Some tests of an operator's expansion ask for more digits than its steps can give."""
    names = [declared.name for declared in case.model.graph.input]
    inputs, expected = (as_arrays(values) for values in case.data_sets[0])
    got = ReferenceEvaluator(case.model).run(None, dict(zip(names, inputs, strict=True)))
    try:
        check_close(as_tensors(as_arrays(got)), as_tensors(expected), case)
    except AssertionError:
        return False
    return True


def run(case: Any, form: str, folder: Path) -> tuple[str, str]:
    """The outcome, such as `passed`, `refused` or `wrong`, and why."""
    model, inputs, expected = in_form(case, form)
    onnx.save(model, path := folder / "model.onnx")
    try:
        got = fuseline.compile(path, threads=1)(*inputs)
        got = [got] if len(expected) == 1 else got
        if not inputs:
            got = as_tensors(as_arrays(got))
        check_close(got, expected, case)
    except fuseline.Unsupported as error:
        return "refused", str(error).removeprefix(f"{path}: ")
    except AssertionError as error:
        if case.name in ROUNDED_OTHERWISE:
            return "rounded otherwise", str(error)
        is_sound = is_passed_by_reference(case)
        return "wrong" if is_sound else "failed by the reference too", str(error)
    except fuseline.Error as error:
        return "wrong", str(error)
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--form", choices=FORMS, action="append")
    parser.add_argument("--verbose", action="store_true", help="also list the refusals")
    arguments = parser.parse_args()
    chosen = [case for case in cases() if re.search(arguments.pattern, case.name)]
    wrong = 0
    with tempfile.TemporaryDirectory() as folder, Table("onnx nodes", "Form", ("onnx",)) as table:
        for form in arguments.form or FORMS:
            counts: collections.Counter[str] = collections.Counter()
            for case in chosen:
                outcome, reason = run(case, form, Path(folder))
                counts[outcome] += 1
                if outcome == "wrong" or (outcome != "passed" and arguments.verbose):
                    print(f"{outcome} {case.name}: {' '.join(reason.split())[:300]}", flush=True)
            cells = {each.title(): counts.pop(each, 0) for each in ("passed", "refused", "wrong")}
            table.add(form, {"Tests": len(chosen), **cells, "Set aside": counts.total()})
            wrong += cells["Wrong"]
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
