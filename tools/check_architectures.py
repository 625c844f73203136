"""Compiles architectures from torchvision, timm and transformers with `strict=True`, and compares
them with eager PyTorch. The weights are random, so nothing is downloaded.

usage: check_architectures.py [NAME ...]
"""

import argparse
import inspect
import math
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fuseline

# The largest error that passes, as a share of how far its output moves between two inputs. The
# output's size would be a weaker measure, since a bias can be most of that.
TOLERANCE = 1e-3

Inputs = dict[str, torch.Tensor]
Case = tuple[nn.Module, Callable[[], Inputs]]

TOKENS = 500


def image(name: str, *sizes: int) -> Callable[[], Inputs]:
    return lambda: {name: torch.randn(2, 3, *sizes)}


def text() -> Inputs:
    mask = torch.arange(24) < torch.randint(12, 25, (2, 1))
    return {"input_ids": torch.randint(5, TOKENS, (2, 24)), "attention_mask": mask.long()}


def answer() -> Inputs:
    return {"decoder_input_ids": torch.randint(5, TOKENS, (2, 7))}


def translation() -> Inputs:
    return text() | answer()


def waves() -> Inputs:
    return {"input_values": torch.randn(2, 4000)}


def from_torchvision(name: str, size: int = 64, **options: Any) -> Case:
    import torchvision

    sizes = (8, size, size) if name == "r2plus1d_18" else (size, size)
    model = torchvision.models.get_model(name, **options)
    return model, image(next(iter(inspect.signature(model.forward).parameters)), *sizes)


def from_timm(name: str, size: int = 64, **options: Any) -> Case:
    import timm

    return timm.create_model(name, **options), image("x", size, size)


def from_transformers(name: str, inputs: Callable[[], Inputs], **options: Any) -> Case:
    import transformers

    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, name)
    return kind(kind.config_class(use_cache=False, **options)), inputs


SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}
LANGUAGE = {**SMALL, "vocab_size": TOKENS}
DECODER = {**LANGUAGE, "num_key_value_heads": 2, "head_dim": 16}
BOTH_HALVES = {
    "d_model": 64,
    "vocab_size": TOKENS,
    "pad_token_id": 1,
    **{f"{half}coder_layers": 2 for half in ("en", "de")},
    **{f"{half}coder_attention_heads": 4 for half in ("en", "de")},
    **{f"{half}coder_ffn_dim": 96 for half in ("en", "de")},
}
SPEECH = {**SMALL, "conv_dim": [32] * 7}

vision, timm_model, transformer = (
    partial(partial, source) for source in (from_torchvision, from_timm, from_transformers)
)

ARCHITECTURES: dict[str, Callable[[], Case]] = {
    "resnet": vision("resnet18"),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "squeezenet": vision("squeezenet1_1"),
    "googlenet": vision("googlenet", init_weights=False, aux_logits=False),
    "regnet": vision("regnet_y_400mf"),
    "swin_v2": vision("swin_v2_t"),
    "lraspp": vision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "r2plus1d": vision("r2plus1d_18", 32),
    "convnext_v2": timm_model("convnextv2_atto"),
    "efficientnet": timm_model("tf_efficientnet_lite0"),
    "nfnet": timm_model("test_nfnet"),
    "mixer": timm_model("mixer_s32_224", img_size=64),
    "poolformer": timm_model("poolformer_s12"),
    "mobilevit": timm_model("mobilevit_xxs", 96),
    "xcit": timm_model("xcit_nano_12_p16_224"),
    "eva": timm_model("eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "volo": timm_model("volo_d1_224", img_size=64),
    "dinov2": transformer("Dinov2Model", image("pixel_values", 42, 70), **SMALL),
    "segformer": transformer("SegformerForSemanticSegmentation", image("pixel_values", 64, 64)),
    "clip": transformer(
        "CLIPModel",
        lambda: text() | image("pixel_values", 64, 64)(),
        text_config={**LANGUAGE, "eos_token_id": 2, "bos_token_id": 1},
        vision_config={**SMALL, "image_size": 64},
    ),
    "bert": transformer("BertForMaskedLM", text, **LANGUAGE),
    "deberta_v2": transformer(
        "DebertaV2Model",
        text,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        **LANGUAGE,
    ),
    "modernbert": transformer("ModernBertModel", text, pad_token_id=0, **LANGUAGE),
    "convbert": transformer("ConvBertModel", text, embedding_size=64, **LANGUAGE),
    "gpt2": transformer("GPT2LMHeadModel", text, n_embd=64, n_layer=2, n_head=4, vocab_size=TOKENS),
    "bloom": transformer("BloomForCausalLM", text, vocab_size=TOKENS),
    "llama": transformer("LlamaForCausalLM", text, **DECODER),
    "gemma3": transformer("Gemma3ForCausalLM", text, sliding_window=8, **DECODER),
    "mixtral": transformer(
        "MixtralForCausalLM", text, experts_implementation="batched_mm", **DECODER
    ),
    "mamba": transformer("MambaForCausalLM", text, **LANGUAGE),
    "t5": transformer(
        "T5ForConditionalGeneration",
        translation,
        d_model=64,
        d_ff=96,
        num_layers=2,
        vocab_size=TOKENS,
    ),
    "bart": transformer("BartForConditionalGeneration", translation, **BOTH_HALVES),
    "whisper": transformer(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 80, 100)} | answer(),
        max_source_positions=50,
        **BOTH_HALVES,
    ),
    "wav2vec2": transformer("Wav2Vec2ForCTC", waves, **SPEECH),
    "wavlm": transformer("WavLMModel", waves, **SPEECH),
    "conformer": transformer("Wav2Vec2ConformerModel", waves, **SPEECH),
    "moonshine": transformer(
        "MoonshineForConditionalGeneration",
        lambda: waves() | answer(),
        hidden_size=64,
        vocab_size=TOKENS,
    ),
    "hifigan": transformer(
        "SpeechT5HifiGan",
        lambda: {"spectrogram": torch.randn(2, 12, 80)},
        upsample_initial_channel=64,
        initializer_range=0.1,
    ),
}


def as_if_trained(model: nn.Module, inputs: Inputs) -> None:
    """Fresh weights hide faults: many are 0 or 1, and batch norms have seen no data."""
    for weight in model.parameters():
        if weight.numel() > 1 and weight.std() == 0:
            weight += 0.1 * torch.randn_like(weight)
    model.eval()
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.train().momentum = 1.0
    model(**inputs)
    model.eval()


def tensors_in(outputs: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]


def largest_error(case: Case) -> float:
    model, draw = case
    as_if_trained(model, draw())
    program = fuseline.compile(model, strict=True)
    calls = draw(), draw()
    ours, theirs = ([tensors_in(run(**inputs)) for inputs in calls] for run in (program, model))
    torch.testing.assert_close(ours, theirs, atol=math.inf, rtol=0)  # Sizes, dtypes and NaN.
    errors = []
    for our_pair, their_pair in zip(
        zip(*ours, strict=True), zip(*theirs, strict=True), strict=True
    ):
        got, want = torch.stack(our_pair).double(), torch.stack(their_pair).double()
        movement = (want[0] - want[1]).abs().max().clamp(min=torch.finfo().tiny)
        errors.append((got - want).abs().max() / movement)
    return float(torch.stack(errors).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=" ".join(ARCHITECTURES))
    names = parser.parse_args().names or list(ARCHITECTURES)
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"there is no architecture {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    matches = 0
    for name in names:
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            with torch.no_grad():
                error = largest_error(ARCHITECTURES[name]())
            verdict = f"{'matches' if error <= TOLERANCE else 'DIFFERS'} by {error:.1e}"
            matches += error <= TOLERANCE
        except Exception as failure:
            verdict = f"FAILS with {type(failure).__name__}: {failure}"
        print(f"{name:14}{time.perf_counter() - start:5.1f} s  {verdict}", flush=True)
    print(f"{matches} of {len(names)} architectures match eager")
    return 0 if matches == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
