"""The programs that Fuseline's speed goals are stated on.

Each entry of WORKLOADS builds a module in eval mode and one tuple of inputs. Weights are
random and seeded, so nothing is downloaded. Groups: `fused` (element-wise and reduction
chains), `small` (a call takes microseconds), `models` (whole networks, batch 1, fp32) and
`others` (networks of other families).
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]
GROUPS = ("fused", "small", "models", "others")
WORKLOADS: dict[str, tuple[str, Callable[[], Case]]] = {}


def workload(group: str) -> Callable[[Callable[[], Case]], Callable[[], Case]]:
    def register(make: Callable[[], Case]) -> Callable[[], Case]:
        WORKLOADS[make.__name__] = (group, make)
        return make

    return register


def build(name: str, batch: int = 1) -> Case:
    """A `batch` repeats the inputs of a network along their first dimension."""
    torch.manual_seed(0)
    module, inputs = WORKLOADS[name][1]()
    return module.eval().requires_grad_(False), tuple(torch.cat([x] * batch) for x in inputs)


class Function(nn.Module):
    def __init__(self, body: Callable[..., object]) -> None:
        super().__init__()
        self.body = body

    def forward(self, *args: Tensor) -> object:
        return self.body(*args)


class FirstOutput(nn.Module):
    """A Hugging Face model reduced to tensors in, one tensor out."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


def with_trained_statistics(model: nn.Module, sample: Tensor) -> Case:
    """Sets batch-norm statistics from data: with the defaults, activations vanish or blow up."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, *sample.shape[1:]))
    return model, (sample,)


@workload("fused")
def cat_log_tanh() -> Case:
    parts = tuple(torch.rand(n) + 0.1 for n in (100_000, 200_000, 300_000))
    return Function(lambda x, y, z: torch.cat([x, y, z]).log().tanh()), parts


@workload("fused")
def bias_gelu() -> Case:
    return Function(lambda x, b: F.gelu(x + b)), (torch.randn(512, 3072), torch.randn(3072))


@workload("fused")
def masked_softmax() -> Case:
    mask = torch.ones(256, 256, dtype=torch.bool).triu(1)
    body = Function(lambda s, m: (s * 0.125).masked_fill(m, float("-inf")).softmax(-1))
    return body, (torch.randn(12, 256, 256), mask)


@workload("fused")
def residual_layer_norm() -> Case:
    body = Function(lambda x, r, w, b: F.layer_norm(x + r, (768,), w, b))
    return body, (
        torch.randn(1024, 768),
        torch.randn(1024, 768),
        torch.randn(768),
        torch.randn(768),
    )


@workload("fused")
def rotary() -> Case:
    def body(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    return Function(body), (torch.randn(16, 512, 64), torch.randn(512, 64), torch.randn(512, 64))


@workload("fused")
def lstm_gates() -> Case:
    def body(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = gates.chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    return Function(body), (torch.randn(256, 2048), torch.randn(256, 512))


@workload("fused")
def transposed_add() -> Case:
    return Function(lambda a, b: (a + b.t()).relu()), (
        torch.randn(1000, 1000),
        torch.randn(1000, 1000),
    )


@workload("fused")
def lennard_jones() -> Case:
    def body(points: Tensor) -> Tensor:
        inverse = 1 / ((points[:, None] - points[None]).square().sum(-1) + 0.5)
        return (inverse**6 - inverse**3).sum(-1)

    return Function(body), (torch.rand(1000, 3) * 10,)


@workload("small")
def tiny_pointwise() -> Case:
    return Function(lambda x, y: ((x + 3) * (y / 3)).tanh() + y), (torch.randn(64), torch.randn(64))


@workload("small")
def policy_mlp() -> Case:
    layers = [
        nn.Linear(48, 128),
        nn.ELU(),
        nn.Linear(128, 128),
        nn.ELU(),
        nn.Linear(128, 12),
        nn.Tanh(),
    ]
    return nn.Sequential(*layers), (torch.randn(1, 48),)


@workload("small")
def audio_tcn() -> Case:
    layers: list[nn.Module] = [nn.Conv1d(1, 16, 1)]
    for level in range(6):
        layers += [nn.Conv1d(16, 16, 3, dilation=2**level), nn.Tanh()]
    return nn.Sequential(*layers, nn.Conv1d(16, 1, 1)), (torch.randn(1, 1, 190),)


@workload("small")
def tiny_transformer() -> Case:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), (torch.randn(1, 16, 64),)


def vision(name: str) -> Case:
    import torchvision

    return with_trained_statistics(torchvision.models.get_model(name), torch.randn(1, 3, 224, 224))


@workload("models")
def resnet18() -> Case:
    return vision("resnet18")


@workload("models")
def resnet50() -> Case:
    return vision("resnet50")


@workload("models")
def mobilenet_v2() -> Case:
    return vision("mobilenet_v2")


def encoder(length: int, **sizes: int) -> Case:
    from transformers import BertConfig, BertModel

    model = FirstOutput(
        BertModel(BertConfig(**sizes), add_pooling_layer=False), "input_ids", "attention_mask"
    )
    mask = (torch.arange(length) < length - 5).long()[None]
    return model, (torch.randint(1000, 30000, (1, length)), mask)


@workload("models")
def minilm() -> Case:
    return encoder(32, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


@workload("models")
def bert_base() -> Case:
    return encoder(128)


@workload("models")
def gpt2() -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = FirstOutput(GPT2LMHeadModel(GPT2Config(use_cache=False)), "input_ids")
    return model, (torch.randint(0, 50000, (1, 64)),)


@workload("models")
def vit_base() -> Case:
    from transformers import ViTConfig, ViTModel

    model = FirstOutput(ViTModel(ViTConfig(), add_pooling_layer=False), "pixel_values")
    return model, (torch.randn(1, 3, 224, 224),)


def add_other(name: str, make: Callable[[], Case]) -> None:
    WORKLOADS[name] = ("others", make)


def from_timm(name: str) -> Case:
    import timm

    return with_trained_statistics(timm.create_model(name), torch.randn(1, 3, 224, 224))


for _name in ("efficientnet_b0", "densenet121", "convnext_tiny", "resnext50_32x4d", "googlenet"):
    add_other(_name, functools.partial(vision, _name))
for _name in ("mobilenetv3_large_100", "swin_tiny_patch4_window7_224"):
    add_other(_name.partition("_")[0], functools.partial(from_timm, _name))


@workload("others")
def llama() -> Case:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=8,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return FirstOutput(LlamaModel(config), "input_ids"), (torch.randint(0, 30000, (1, 256)),)


@workload("others")
def t5_encoder() -> Case:
    from transformers import T5Config, T5EncoderModel

    model = FirstOutput(T5EncoderModel(T5Config()), "input_ids")
    return model, (torch.randint(0, 30000, (1, 64)),)


@workload("others")
def whisper_encoder() -> Case:
    from transformers import WhisperConfig, WhisperModel

    model = FirstOutput(WhisperModel(WhisperConfig()).encoder, "input_features")
    return model, (torch.randn(1, 80, 3000),)


def chosen(which: list[str]) -> dict[str, list[str]]:
    """The workloads that `which` names, singly or by their group, listed under their groups."""
    groups: dict[str, list[str]] = {}
    for name, (group, _) in WORKLOADS.items():
        if name in which or group in which:
            groups.setdefault(group, []).append(name)
    return groups
