"""torchvision's operators for detection, and whole detectors."""

import pytest
import torch

import fuseline
from built import Library
from support import assert_same_values, check, sample

torchvision = pytest.importorskip("torchvision")
ops = torchvision.ops


def boxes(count, dtype=torch.float32):
    corners = torch.rand(count, 2, dtype=dtype) * 20
    return torch.cat([corners, corners + torch.rand(count, 2, dtype=dtype) * 12], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [0, 1, 7, 300])
def test_nms(count, dtype):
    scores = sample(count, dtype=dtype).round(decimals=1)  # Some are tied.
    check(
        lambda b, s: (ops.nms(b, s, 0.3), ops.nms(b.round(), s, 0.5)), boxes(count, dtype), scores
    )


def test_batched_nms_is_recorded_once_for_any_number_of_boxes(recordings):
    def best(found, scores, classes):
        likely = scores > 0
        return ops.batched_nms(found[likely], scores[likely], classes[likely], 0.4)

    program, counts = fuseline.compile(best, strict=True), []
    for shift in (0, -9, 9, 1):
        inputs = boxes(1500), sample(1500, dtype=torch.float64), torch.randint(5, (1500,))
        inputs = inputs[0], (inputs[1].argsort() - 750) / 750 + shift, inputs[2]
        assert_same_values(program(*inputs), best(*inputs))
        counts.append(len(recordings))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 1, 2, 3])
def test_roi_align(ratio, aligned):
    regions = torch.cat([torch.randint(2, (11, 1)), boxes(11) - 3], 1).double()
    image = sample(2, 19, 12, 10, dtype=torch.float64)
    check(lambda x, r: ops.roi_align(x, r, (3, 4), 0.5, ratio, aligned), image, regions)


@torch.no_grad()
def test_a_two_stage_detector_runs_whole_from_python_and_from_c(tmp_path):
    detection = torchvision.models.detection
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8, 8), torch.nn.Tanh())
    backbone.out_channels = 16
    model = detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=detection.rpn.AnchorGenerator([(16, 32)], [(0.5, 1)]),
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(16 * 9, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 4),
        min_size=64,
        box_score_thresh=0.26,
        rpn_post_nms_top_n_test=20,
    )
    model = model.double().eval()  # Rounding then changes no ranking.
    program = fuseline.compile(model, ([torch.rand(3, 50, 70).double()],), strict=True)
    program.build(tmp_path)
    assert "MODEL_OUT_0_BOXES_ELEMENTS" in (tmp_path / "model.h").read_text()

    library = Library(tmp_path, threads=2)
    for brightness in (1, 0, 5):
        image = torch.rand(3, 50, 70).double() * brightness
        want = model([image])
        torch.testing.assert_close(program([image]), want)
        torch.testing.assert_close(library(image), list(want[0].values()))
