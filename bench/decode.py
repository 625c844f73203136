"""Times `generate` beside llama.cpp, and measures how far each precision moves the predictions.

A prompt has 128 tokens, and decoding is timed on the 64 after them. The divergence is the mean
Kullback-Leibler divergence from float32, on the later half of windows of Python's manual. The large
model has a billion random weights, so it has no divergence.

llama.cpp's programs must be on the path; `tools/build_llama.sh` builds them.

usage: decode.py [--large] [--rounds 5]
"""

import argparse
import copy
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import fuseline
from pretrained import paragraphs
from race import settle
from results import Table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PROMPT, DECODE, WINDOW, WINDOWS = 128, 64, 256, 6

Round = Callable[[], tuple[float, float]]  # Gives the tokens a second of a prompt and of decoding.


def command(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        list(map(str, words)), check=True, capture_output=True, text=True, errors="replace"
    )


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    config, out = model.config, gguf.GGUFWriter(path, "llama")
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_add_bos_token(False)
    out.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    out.add_token_merges([" ".join(pair) for pair in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.clone().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def llama_round(path: Path) -> Round:
    def rate(*settings: object) -> float:
        threads = torch.get_num_threads()
        done = command("llama-bench", "-m", path, "-t", threads, "-r", 1, "-o", "json", *settings)
        return json.loads(done.stdout)[0]["avg_ts"]

    return lambda: (rate("-p", PROMPT, "-n", 0), rate("-p", 0, "-n", DECODE, "-d", PROMPT))


def llama_divergence(path: Path, full: Path, text: Path) -> float:
    logits = full.with_suffix(".logits")
    settings = ["-f", text, "-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS]
    settings += ["-t", torch.get_num_threads(), "--kl-divergence-base", logits]
    if not logits.exists():
        command("llama-perplexity", "-m", full, *settings)
    done = command("llama-perplexity", "-m", path, *settings, "--kl-divergence")
    return float(re.findall(r"Mean\s+KLD:\s+(\S+)", done.stdout + done.stderr)[0])


def generate_round(model: Any, prompt: torch.Tensor) -> Round:
    def seconds(count: int) -> float:
        start, mask = time.perf_counter(), torch.ones_like(prompt)
        model.generate(
            prompt, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count
        )
        return time.perf_counter() - start

    def one_round() -> tuple[float, float]:
        first = seconds(1)
        return PROMPT / first, DECODE / (seconds(1 + DECODE) - first)

    for _ in range(2):
        seconds(3)
        fuseline.status(model).wait()
    return one_round


def divergence(model: Any, reference: Any, windows: torch.Tensor) -> float:
    def predictions(subject: Any) -> torch.Tensor:
        logits = torch.cat([subject(window[None]).logits for window in windows])
        return logits[:, WINDOW // 2 : -1].double().log_softmax(-1)

    want = predictions(reference)
    return float((want.exp() * (want - predictions(model))).sum(-1).mean())


def race(is_large: bool, count: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    if is_large:
        config = transformers.AutoConfig.from_pretrained(MODEL, **LARGE)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text, full = folder / "text", folder / "F32.gguf"
    text.write_text(" ".join(paragraphs()[:80]))
    tokens = tokenizer(text.read_text(), return_tensors="pt").input_ids
    prompt, windows = tokens[:, :PROMPT], tokens[0, : WINDOW * WINDOWS].view(WINDOWS, WINDOW)

    rounds, divergences = {"PyTorch": generate_round(model, prompt)}, {}
    write_gguf(model, tokenizer, full)
    for kind in "Q8_0", "Q4_0", "Q4_K_M":
        name, path = f"llama.cpp {kind}", folder / f"{kind}.gguf"
        command("llama-quantize", full, path, kind)
        rounds[name] = llama_round(path)
        if not is_large:
            divergences[name] = llama_divergence(path, full, text)
    for precision in None, "int8", "int4":
        name = f"Fuseline {precision or ''}".strip()
        twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        rounds[name] = generate_round(fuseline.accelerate(twin, precision=precision), prompt)
        if precision and not is_large:
            divergences[name] = divergence(twin, model, windows)

    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in rounds}
    for _ in range(count):
        for name, one_round in rounds.items():
            settle()
            rates[name].append(one_round())
    with Table(
        "decode large" if is_large else "decode", "Tokens a second", ("transformers",)
    ) as table:
        for name, samples in rates.items():
            prompts, steps = map(statistics.median, zip(*samples, strict=True))
            cells = {"Prompt": prompts, "Decoding": steps}
            table.add(name, cells if is_large else {**cells, "Divergence": divergences.get(name)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--rounds", default=5, type=int)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        race(args.large, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
