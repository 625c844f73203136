"""Recurrent layers, and the fused operators of transformer modules, against eager."""

import re

import pytest
import torch
from torch import nn

import fuseline
from support import assert_same, cases, check, plan_of, sample


def module_of(line, dtype=torch.float64):
    return eval(line, {"nn": nn}).to(dtype).eval().requires_grad_(False)


@cases("""
    nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, dropout=0.5)
    nn.LSTM(5, 6, 2, bias=False, proj_size=3)
    nn.GRU(5, 6, 2, bidirectional=True)
    nn.RNN(5, 6, nonlinearity="relu")
    nn.RNN(5, 6, bias=False, batch_first=True)
""")
@pytest.mark.parametrize("size", [4, 11])
def test_layers(line, size):
    check(module_of(line), sample(size, size - 1, 5, dtype=torch.float64))


@cases("""
    nn.LSTMCell(5, 6)
    nn.GRUCell(5, 6)
    nn.RNNCell(5, 6, bias=False)
""")
def test_cells(line):
    cell = module_of(line)
    check(lambda x: cell(x, cell(x)), sample(3, 5, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrower_dtypes(dtype):
    check(module_of("nn.GRU(5, 20)", dtype), sample(6, 5, dtype=dtype))


def test_a_long_sequence_is_a_loop_and_one_plan_serves_all_lengths():
    lstm = module_of("nn.LSTM(5, 6, 2, bidirectional=True)")
    graph = fuseline.capture(lstm, (sample(50, 3, 5).double(),))
    assert len(re.findall(r"^  +kernel\d+\(", plan_of(graph), re.MULTILINE)) < 40
    program = fuseline.compile(lstm, dynamic_shapes=({0: torch.export.Dim("steps", min=1)},))
    for steps in (20, 2, 20_000):
        assert_same(program(x := sample(steps, 3, 5).double()), lstm(x))
    assert program.stats.compilations == 1


def test_a_layer_within_a_branch():
    gru = module_of("nn.GRU(5, 5, batch_first=True)")
    weights = [weight.detach() for weight in gru.parameters()]

    def layer(x):
        return torch.gru(x, x[None, :, 0] * 0, weights, True, 1, 0.0, False, False, True)[
            0
        ].contiguous()

    def body(x):
        return torch.cond(x.sum() > 0, layer, torch.neg, (x,))

    x = sample(2, 12, 5).double().abs()
    assert_same(fuseline.compile(body)(x), gru(x)[0].contiguous())


def test_an_lstm_in_core_aten():
    lstm, x = module_of("nn.LSTM(5, 6, bidirectional=True)", torch.float32), sample(4, 3, 5)
    with torch.no_grad():
        exported = torch.export.export(lstm, (x,)).run_decompositions()
    torch.testing.assert_close(fuseline.compile(exported, strict=True)(x), exported.module()(x))


PACKED = """graph(%rows, %counts, %state, %weights : Tensor[]):
  %yes : bool = prim::Constant[value=1]()
  %no : bool = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %none : float = prim::Constant[value=0.]()
  %outputs, %last = aten::gru(%rows, %counts, %state, %weights, %yes, %one, %none, %no, %yes)
  return (%outputs, %last)"""


def test_packed_sequences_need_no_plan_for_each_length():
    gru = module_of("nn.GRU(5, 6, bidirectional=True)")
    program = fuseline.compile(fuseline.parse(PACKED))
    state, weights = sample(2, 3, 6).double(), [weight.data for weight in gru.parameters()]
    for lengths in (5, 3, 1), (5, 2, 2):
        packed = nn.utils.rnn.pack_sequence([sample(length, 5).double() for length in lengths])
        outputs, last = gru(packed, state)
        assert_same(program(packed.data, packed.batch_sizes, state, weights), (outputs.data, last))
    assert program.stats.compilations == 1


@pytest.mark.parametrize("mask_type", [None, 0, 1, 2])
def test_the_fast_paths_of_transformer_modules(mask_type):
    layer = module_of("nn.TransformerEncoderLayer(8, 2, 12)")
    weights = [weight.data for weight in layer.parameters()]
    attention, feed_forward, norms = weights[:4], weights[4:8], weights[8:]
    mask = torch.rand({0: (5, 5), 1: (3, 5)}.get(mask_type, (3, 2, 5, 5))) < 0.4
    mask[..., 0] = False

    def body(x, mask):
        mask = None if mask_type is None else mask
        varied = mask_type == 1, mask_type == 2
        return (
            torch._native_multi_head_attention(
                x, x * 2, -x, 8, 2, *attention, mask, True, varied[0], mask_type
            ),
            torch._transformer_encoder_layer_fwd(
                x, 8, 2, *attention, *varied, 1e-5, *norms, *feed_forward, mask, mask_type
            ),
        )

    check(body, sample(3, 5, 8).double(), mask)
