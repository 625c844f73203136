"""Times `fuseline.accelerate` under `SentenceTransformer.encode` and Whisper's `generate`.

`encode` takes 1,000 sentences of Python's manual. Each of its rounds is a new process with an empty
kernel cache, and the cold time starts before the `accelerate` line. The peers stand in for the
library's ONNX and OpenVINO back ends, which need an older transformers: they run the encoder within
the same `encode`, and their export and quantisation are not timed.

Whisper decodes 100 tokens from 30 s of noise, once its code is compiled.

usage: libraries.py [encode] [whisper] [--rounds 3]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import fuseline
from race import settle
from results import Table

ENCODER, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
SENTENCES, TOKENS = 1000, 100
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
PRECISIONS = {"Fuseline": None, "Fuseline int8": "int8"}
PEERS = "ONNX Runtime int8", "OpenVINO int8"


def sentences() -> list[str]:
    text = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
    return list(dict.fromkeys(re.split(r"(?<=\.) (?=[A-Z])", text)))[:SENTENCES]


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(ENCODER)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(INPUTS, inputs, strict=True))).last_hidden_state


def export_for_peers(folder: Path) -> None:
    import nncf
    import openvino as ov
    from onnxruntime import quantization

    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(ENCODER), sentences()
    batches = [tokenizer(texts[i : i + 4], padding=True, return_tensors="pt") for i in range(32)]
    torch.onnx.export(
        Encoder().eval(),
        tuple(batches[0][name] for name in INPUTS),
        folder / "model.onnx",
        input_names=INPUTS,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS},
        dynamo=False,
    )
    lacks_vnni = "vnni" not in Path("/proc/cpuinfo").read_text()
    quantization.quantize_dynamic(
        folder / "model.onnx", folder / "int8.onnx", per_channel=True, reduce_range=lacks_vnni
    )
    data = nncf.Dataset([{name: batch[name].numpy() for name in INPUTS} for batch in batches])
    model, kind = ov.Core().read_model(folder / "model.onnx"), nncf.ModelType.TRANSFORMER
    model = nncf.quantize(model, data, model_type=kind, subset_size=len(batches))
    ov.save_model(model, folder / "int8.xml")


def peer_forward(engine: str, folder: Path) -> Callable[..., Any]:
    threads = torch.get_num_threads()
    if engine == "OpenVINO int8":
        import openvino as ov

        config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        run = ov.Core().compile_model(folder / "int8.xml", "CPU", config)
    else:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(folder / "int8.onnx", options, ["CPUExecutionProvider"])

        def run(feed: dict[str, Any]) -> Any:
            return session.run(None, feed)

    def forward(**given: Any) -> dict[str, torch.Tensor]:
        feed = {name: given[name].numpy() for name in INPUTS}
        return {"last_hidden_state": torch.from_numpy(run(feed)[0])}

    return forward


def encode_once(engine: str, folder: Path) -> None:
    """Prints the cold and the warm seconds, and the least cosine with PyTorch's embeddings."""
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(ENCODER), sentences()
    if engine in PEERS:
        model[0].auto_model.forward = peer_forward(engine, folder)
    start = time.perf_counter()
    if engine in PRECISIONS:
        fuseline.accelerate(model, precision=PRECISIONS[engine])
    model.encode(texts)
    middle = time.perf_counter()
    embeddings = model.encode(texts, convert_to_tensor=True)
    end = time.perf_counter()
    if engine == "PyTorch":
        torch.save(embeddings, folder / "embeddings.pt")
    cosine = torch.cosine_similarity(embeddings, torch.load(folder / "embeddings.pt")).min()
    print(json.dumps([middle - start, end - middle, float(cosine)]))


def in_new_process(*arguments: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--child", *arguments]
        variables = {**os.environ, "FUSELINE_CACHE_DIR": cache}
        return subprocess.run(
            command, env=variables, check=True, capture_output=True
        ).stdout.decode()


def race_encode(rounds: int) -> None:
    results: dict[str, list[list[float]]] = {name: [] for name in ("PyTorch", *PEERS, *PRECISIONS)}
    with tempfile.TemporaryDirectory() as folder:
        in_new_process("export", folder)
        for _ in range(rounds):
            for engine, samples in results.items():
                samples.append(json.loads(in_new_process(engine, folder).splitlines()[-1]))
    with Table("encode", "Seconds", ("sentence-transformers", "onnxruntime", "openvino")) as table:
        for engine, samples in results.items():
            cold, warm, cosine = map(statistics.median, zip(*samples, strict=True))
            table.add(engine, {"Cold": cold, "Warm": warm, "1 − least cosine": f"{1 - cosine:.4f}"})


def race_whisper(rounds: int) -> None:
    audio = torch.randn(30 * 16000, generator=torch.Generator().manual_seed(0)) / 10
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extract(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "language": "en"}

    calls, times = {}, {}
    for engine in "PyTorch", *PRECISIONS:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
        if engine in PRECISIONS:
            fuseline.accelerate(model, precision=PRECISIONS[engine])
        calls[engine] = lambda model=model: model.generate(features, **settings)
        calls[engine]()
        fuseline.status(model).wait()
    for _ in range(rounds):
        for engine, call in calls.items():
            settle()
            times.setdefault(engine, []).append(timeit.timeit(call, number=1))
    with Table("whisper", "Whisper-tiny", ("transformers",)) as table:
        for engine, call in calls.items():
            is_same = "yes" if torch.equal(call(), calls["PyTorch"]()) else "no"
            table.add(engine, {"Seconds": statistics.median(times[engine]), "Same tokens": is_same})


def main() -> None:
    races = {"encode": race_encode, "whisper": race_whisper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", metavar="NAME", help=", ".join(races))
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if args.child is None:
        for name in args.which or races:
            races[name](args.rounds)
    elif args.child[0] == "export":
        export_for_peers(Path(args.child[1]))
    else:
        encode_once(args.child[0], Path(args.child[1]))


if __name__ == "__main__":
    main()
