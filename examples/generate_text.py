"""Greedy decoding with a key-value cache on generated code, compared with eager PyTorch.

It needs `transformers`, and downloads the model (350 MB) from Hugging Face.

usage: generate_text.py [PROMPT] [--tokens 64] [--rounds 3]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, DynamicLayer

import fuseline

NAME = "distilbert/distilgpt2"


class InPlaceLayer(DynamicLayer):
    """One layer's keys and values. A step writes its own and copies none of the earlier ones."""

    def __init__(self, memory: torch.Tensor, length: int) -> None:
        super().__init__()
        self.memory, self.length = memory, length

    def get_seq_length(self) -> int:
        return self.length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        count = keys.shape[2]
        self.memory[0].narrow(2, self.length, count).copy_(keys)
        self.memory[1].narrow(2, self.length, count).copy_(values)
        self.length = self.length + count
        return self.memory.narrow(3, 0, self.length).unbind()


class Step(torch.nn.Module):
    """Takes the `tokens` that follow the first `length`, and returns the likeliest next one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def empty_cache(self) -> list[torch.Tensor]:
        config = self.model.config
        sizes = (2, 1, config.n_head, config.n_positions, config.n_embd // config.n_head)
        return [torch.empty(sizes) for _ in range(config.n_layer)]

    def forward(self, tokens: torch.Tensor, cache: list[torch.Tensor], length: int) -> torch.Tensor:
        past = Cache(layers=[InPlaceLayer(memory, length) for memory in cache])
        return self.model(tokens, past_key_values=past, logits_to_keep=1).logits.argmax(-1)


def decode(
    step: Callable[..., torch.Tensor], cache: list[torch.Tensor], tokens: torch.Tensor, count: int
) -> list[int]:
    length, result = 0, []
    for _ in range(count):
        tokens, length = step(tokens, cache, length), length + tokens.shape[1]
        result.append(int(tokens))
    return result


def decode_as_usual(model: Any, tokens: torch.Tensor, count: int) -> list[int]:
    """With the cache that the library makes for itself."""
    past, result = None, []
    for _ in range(count):
        output = model(tokens, past_key_values=past, use_cache=True, logits_to_keep=1)
        tokens, past = output.logits.argmax(-1), output.past_key_values
        result.append(int(tokens))
    return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first compiler was written by")
    parser.add_argument("--tokens", default=64, type=int)
    parser.add_argument("--rounds", default=3, type=int)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    step = Step(model)
    cache = step.empty_cache()
    program = fuseline.compile(
        step,
        dynamic_shapes={"tokens": {1: Dim.AUTO}, "cache": [None] * len(cache), "length": Dim.AUTO},
        threads=torch.get_num_threads(),
        strict=True,
    )

    runs = {
        "fuseline": lambda: decode(program, cache, prompt, args.tokens),
        "eager": lambda: decode_as_usual(model, prompt, args.tokens),
        "eager with the in-place cache": lambda: decode(step, cache, prompt, args.tokens),
    }
    ours, *others = (run() for run in runs.values())
    print(f"same tokens as eager: {all(ours == theirs for theirs in others)}")
    print(f"compilations: {program.stats.compilations}")

    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(args.rounds):
        for name, run in runs.items():
            time.sleep(0.1)  # The workers of the last one stop spinning.
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    speeds = {name: args.tokens / statistics.median(times) for name, times in seconds.items()}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.1f} tokens a second")
    print(f"{speeds.pop('fuseline') / max(speeds.values()):.2f}x as fast as the faster eager")
    print(args.prompt + tokenizer.decode(ours))


if __name__ == "__main__":
    main()
