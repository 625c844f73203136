"""Times whole torchvision detectors beside eager PyTorch and ONNX Runtime, from Python and from C.

The weights are random. The batch norms have seen the picture, and the threshold is lowered until
some hundred boxes pass it, so that the post-processing has its usual work.

usage: detectors.py [NAME ...] [--threads 2]
"""

import argparse
import ctypes
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from torchvision.models import get_model

import fuseline
from engines import Call
from race import in_turns
from results import Cell, Table

SMALL = {"min_size": 320, "max_size": 640}
DETECTORS = {
    "ssdlite320_mobilenet_v3_large": {"score_thresh": 0.05},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"box_score_thresh": 0.014},
    "fasterrcnn_resnet50_fpn": {"box_score_thresh": 0.03, "rpn_post_nms_top_n_test": 300, **SMALL},
    "retinanet_resnet50_fpn": {"score_thresh": 0.0108, **SMALL},
    "fcos_resnet50_fpn": {"score_thresh": 0.15, **SMALL},
}


class OnePicture(nn.Module):
    def __init__(self, name: str, picture: Tensor) -> None:
        super().__init__()
        self.detector = get_model(name, weights=None, weights_backbone=None, **DETECTORS[name])
        self.eval()
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.train().momentum = 1
        self.detector([picture, picture.flip(1), 1 - picture])
        self.eval()

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.detector([picture])
        return found["scores"], found["boxes"], found["labels"]


def from_onnx(model: nn.Module, picture: Tensor, folder: Path, threads: int) -> Call:
    # torchvision supports only this exporter for its detectors.
    torch.onnx.export(model, (picture,), folder / "model.onnx", input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda: session.run(None, {"x": picture.numpy()})


def from_c(program: fuseline.Program, picture: Tensor, folder: Path, threads: int) -> Call:
    """The call returns the scores alone."""
    program.build(folder, cpu="native")
    library, context = ctypes.CDLL(folder / "libmodel.so"), ctypes.c_void_p()
    assert library.model_create(ctypes.byref(context), threads) == 0
    outputs = [torch.empty(10_000) for _ in range(3)]
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (picture, *outputs)]

    def call() -> tuple[Tensor]:
        assert library.model_run(context, *addresses) == 0
        return (outputs[0][: library.model_output_size(context, 0, 0)],)

    return call


def race(name: str, threads: int) -> dict[str, Cell]:
    torch.manual_seed(0)
    coarse = torch.rand(1, 3, 15, 20)
    picture = nn.functional.interpolate(coarse, (360, 480), mode="bilinear")[0]
    model = OnePicture(name, picture)
    program = fuseline.compile(model, picture, threads=threads, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "Eager": lambda: model(picture),
            "ONNX Runtime": from_onnx(model, picture, Path(folder), threads),
            "From Python": lambda: program(picture),
            "From C": from_c(program, picture, Path(folder), threads),
        }
    scores = [torch.as_tensor(call()[0]) for call in calls.values()]
    for ours in scores[2:]:
        torch.testing.assert_close(ours, scores[0], rtol=1e-2, atol=0)
    times = [seconds * 1e3 for seconds in in_turns(list(calls.values()))]
    lead = min(times[:2]) / max(times[2:])
    return {"Boxes": len(scores[0]), **dict(zip(calls, times, strict=True)), "Lead": lead}


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DETECTORS)
    parser.add_argument("--threads", default=2, type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    with Table("detectors", "ms a call", ("torchvision", "onnxruntime")) as table:
        for name in args.names:
            table.add(f"`{name}`", race(name, args.threads))


if __name__ == "__main__":
    main()
