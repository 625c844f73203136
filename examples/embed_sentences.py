"""Embeds sentences with a pretrained model on generated code, and compares with eager PyTorch.

It needs `transformers`, and downloads the model (90 MB) from Hugging Face.
"""

import statistics
import timeit

import torch
from transformers import AutoModel, AutoTokenizer

import fuseline

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sleeps on the warm windowsill.",
    "A kitten is napping in the sun by the window.",
    "The compiler fuses loops to save memory traffic.",
    "Merging two loops into one makes the generated code faster.",
]


class Embedder(torch.nn.Module):
    """The mean of a sentence's token vectors, scaled to unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, **tokens: torch.Tensor) -> torch.Tensor:
        states = self.encoder(**tokens).last_hidden_state
        mask = tokens["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1), dim=1)


@torch.no_grad()
def main() -> None:
    model = Embedder().eval()
    tokens = dict(AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt"))
    program = fuseline.compile(model, tokens, strict=True)

    embeddings = program(**tokens)
    print(f"largest difference from eager: {(embeddings - model(**tokens)).abs().max():.1e}")
    print(f"compiled in {program.stats.compile_seconds:.2f} s to {program.stats.kernels} kernels")
    for name, run in [("fuseline", program), ("eager", model)]:
        times = timeit.repeat(lambda run=run: run(**tokens), number=1, repeat=30)
        print(f"{name}: {statistics.median(times) * 1e3:.1f} ms a call")

    nearest = (embeddings @ embeddings.t()).fill_diagonal_(-1).max(1)
    for sentence, score, other in zip(SENTENCES, *nearest, strict=True):
        print(f"{score:.2f}  {sentence}  ~  {SENTENCES[other]}")


if __name__ == "__main__":
    main()
