"""Pretrained models with real inputs, for work whose accuracy matters.

Weights come from Hugging Face. Each entry of MODELS gives a module and 24 calls of equal sizes:
text from Python's own manual, and crops of scikit-image's sample photographs.
"""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import FirstOutput

Calls = list[tuple[Tensor, ...]]
CALLS = 24


def paragraphs() -> list[str]:
    parts = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    joined = (" ".join(part.split()) for part in parts)
    return list(dict.fromkeys(text for text in joined if len(text) > 200 and text[0].isupper()))


def photographs() -> Calls:
    from skimage import data

    loaders = data.astronaut, data.chelsea, data.coffee, data.rocket
    photos = [torch.tensor(load()).permute(2, 0, 1) / 255 for load in loaders]
    draw, calls = torch.Generator().manual_seed(0), []
    for call in range(CALLS):
        top, left = torch.randint(0, 100, (2,), generator=draw).tolist()
        crop = photos[call % len(photos)][None, :, top:, left:]
        image = F.interpolate(crop, (224, 224), mode="bilinear", antialias=True)
        calls.append((((image - 0.45) / 0.225).contiguous(),))
    return calls


def text_model(name: str, batch: int, length: int, kind: str = "") -> tuple[nn.Module, Calls]:
    import transformers

    tokenize, texts = transformers.AutoTokenizer.from_pretrained(name), paragraphs()
    calls = []
    for call in range(CALLS):
        starts = range(call * batch, (call + 1) * batch)
        rows = [" ".join(texts[start : start + 4]) for start in starts]
        tokens = tokenize(
            rows, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        calls.append((tokens.input_ids, tokens.attention_mask))
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name)
    return FirstOutput(model, "input_ids", "attention_mask"), calls


def image_model(name: str, kind: str = "") -> tuple[nn.Module, Calls]:
    import transformers

    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name)
    return FirstOutput(model, "pixel_values"), photographs()


def timm_model(name: str) -> tuple[nn.Module, Calls]:
    import timm

    return timm.create_model(name, pretrained=True), photographs()


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

MODELS: dict[str, Callable[[], tuple[nn.Module, Calls]]] = {
    "minilm_query": partial(text_model, MINILM, 1, 32),
    "minilm_batch": partial(text_model, MINILM, 8, 96),
    "bert_base": partial(text_model, "google-bert/bert-base-uncased", 1, 128),
    "resnet50": partial(timm_model, "resnet50.a1_in1k"),
    "vit_base": partial(image_model, "google/vit-base-patch16-224", "ForImageClassification"),
    "mpnet": partial(text_model, "sentence-transformers/all-mpnet-base-v2", 1, 64),
    "distilbert_sst2": partial(text_model, SST2, 4, 48, "ForSequenceClassification"),
    "resnet18": partial(timm_model, "resnet18.a1_in1k"),
    "dinov2_small": partial(image_model, "facebook/dinov2-small"),
}
