"""Losses and distances against eager."""

import pytest
import torch
import torch.nn.functional as F

import fuseline
from support import assert_same, cases, check, function_of, kernels_of, sample

WIDTHS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@WIDTHS
@cases("""
    F.l1_loss(x, y), F.mse_loss(x.T, y.T, reduction="none"), F.soft_margin_loss(x, y.sign())
    F.smooth_l1_loss(x, y, beta=0.7), F.smooth_l1_loss(x, y, beta=0), F.huber_loss(x, y, "none", 2)
    F.binary_cross_entropy(x.sigmoid().round(decimals=1), y.sigmoid(), y[0], reduction="sum")
    F.binary_cross_entropy_with_logits(x * 40, y.sigmoid(), y[0], pos_weight=x[0].abs())
    F.kl_div(x, y.relu(), reduction="batchmean"), F.kl_div(x, y, reduction="none", log_target=True)
    F.poisson_nll_loss(x, y.abs() * 2, full=True), F.poisson_nll_loss(x.abs(), y, log_input=False)
    F.hinge_embedding_loss(x, y.sign(), 0.5), F.margin_ranking_loss(x, y, y.sign(), 0.2)
    F.cosine_embedding_loss(x, y, y[:, 0].sign(), 0.1), F.cosine_similarity(x, y[:1], 0)
    F.triplet_margin_loss(x, y, y.flip(0), p=3, swap=True), F.pairwise_distance(x, y, keepdim=True)
    F.pdist(x), F.pdist(y, INF), torch.cdist(x[None], y, 1.5), torch.cdist(x.repeat(5, 1), y)
    F.bilinear(x, y[:, :4], x[:3, :, None] * y[0, :4], y[0, :3])
""")
def test_of_two_tensors(line, dtype):
    check(function_of(line, "xy"), sample(6, 9, dtype=dtype), sample(6, 9, dtype=dtype))


@WIDTHS
@cases("""
    F.nll_loss(x, t, w), F.nll_loss(x[..., 0], t[:, 0], reduction="none"), F.nll_loss(w, t[0, 0])
    F.cross_entropy(x, t, ignore_index=2), F.cross_entropy(x, t * 0, ignore_index=0)
    F.cross_entropy(x, t, w, ignore_index=1, label_smoothing=0.2)
    F.cross_entropy(x, x.softmax(1), w, label_smoothing=0.1), F.one_hot(t.T, 5)
    torch.ops.aten.nll_loss2d_forward(x[..., None], t[..., None], w, 2, 3)
    F.multi_margin_loss(x[..., 0], t[:, 0], 2, 0.5, w), F.multilabel_margin_loss(x[0], t.T[:5] - 1)
""")
def test_of_classes(line, dtype):
    weights = sample(5, dtype=dtype).abs()
    check(function_of(line, "xtw"), sample(7, 5, 7, dtype=dtype), torch.randint(5, (7, 7)), weights)


def test_half_precision():
    line = "F.cross_entropy(x, t), F.mse_loss(x, x.T), F.huber_loss(x, x.T, reduction='none')"
    check(function_of(line, "xt"), sample(7, 7, dtype=torch.bfloat16), torch.randint(7, (7,)))


def test_cross_entropy_stores_no_softmax():
    inputs = sample(64, 1000), torch.randint(1000, (64,))
    assert check(F.cross_entropy, *inputs).stats.arena_bytes < 4000
    assert len(kernels_of(F.cross_entropy, *inputs)) <= 4


@pytest.mark.parametrize(
    "line, message",
    [
        ("F.cross_entropy(x, t)", "out of range"),
        ("F.binary_cross_entropy(x, x)", "between 0 and 1"),
        ("F.one_hot(t, 3)", "less than the number of classes"),
    ],
)
def test_bad_data_is_an_error(line, message):
    with pytest.raises(fuseline.ExecutionError, match=message):
        fuseline.compile(function_of(line, "xt"))(torch.full((2, 3), 1.5), torch.tensor([0, 3]))


CTC = """graph(%scores, %targets, %steps, %lengths):
  %blank : int = prim::Constant[value=0]()
  %losses = aten::ctc_loss(%scores, %targets, %steps, %lengths, %blank, %blank)
  return (%losses)"""


@pytest.mark.parametrize("is_padded", [True, False])
def test_ctc_takes_its_lengths_at_run_time(is_padded):
    scores = sample(9, 4, 5, dtype=torch.float64).log_softmax(2)
    targets = torch.randint(1, 3, (4, 6) if is_padded else (24,))
    program = fuseline.compile(fuseline.parse(CTC))
    for given in ([9, 7, 3, 0], [4, 0, 6, 0]), ([1, 9, 9, 5], [1, 6, 2, 3]):
        steps, lengths = map(torch.tensor, given)
        labels = targets if is_padded else targets[: lengths.sum()]
        want = F.ctc_loss(scores, labels, steps, lengths, reduction="none")
        assert_same(program(scores, targets, steps, lengths), want)
    with pytest.raises(fuseline.ExecutionError, match="input's length"):
        program(scores, targets, steps + 1, lengths)


def test_ctc_with_lists_of_lengths():
    graph = fuseline.parse("""graph(%scores, %targets):
      %steps : int[] = prim::Constant[value=[8, 2, 6]]()
      %lengths : int[] = prim::Constant[value=[3, 4, 0]]()
      %one : int = prim::Constant[value=1]()
      %mean = aten::ctc_loss(%scores, %targets, %steps, %lengths, %one, %one, %one)
      return (%mean)""")
    inputs = sample(8, 3, 5).log_softmax(2), torch.randint(2, 5, (3, 4))
    want = F.ctc_loss(*inputs, [8, 2, 6], [3, 4, 0], blank=1, zero_infinity=True)
    assert_same(fuseline.compile(graph)(*inputs), want)
