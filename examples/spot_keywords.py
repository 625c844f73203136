"""Trains a keyword spotter, builds it as a C library, and runs `spot_keywords.c` on raw samples.

The library holds the whole model, from 16-bit samples through a spectrogram to the words' odds.
Its recordings are synthetic: Piper's voice, an ONNX model that Fuseline runs too, says each word
in many ways. It needs huggingface_hub.

    python examples/spot_keywords.py [FOLDER]
"""

import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import fuseline
from c_program import compile_c

# The words with their phonemes. The last class is noise without a word.
WORDS = {"yes": "jˈɛs", "no": "nˈoʊ", "stop": "stˈɑːp", "go": "ɡˈoʊ", "": ""}
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE, FRAME, BANDS = 22050, 512, 32


class Spotter(nn.Module):
    """Takes clips of one second."""

    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(FRAME))
        mels = torch.log1p(torch.fft.rfftfreq(FRAME, 1 / RATE) / 700)
        places = mels / mels[-1] * (BANDS + 1) - 1
        self.filters = nn.Buffer((1 - (places - torch.arange(BANDS)[:, None]).abs()).relu())
        self.net = nn.Sequential(
            *(nn.BatchNorm1d(BANDS), nn.Conv1d(BANDS, 32, 5, 2), nn.ReLU()),
            *(nn.Conv1d(32, 32, 5, 2), nn.ReLU(), nn.AdaptiveMaxPool1d(1)),
            *(nn.Flatten(), nn.Linear(32, len(WORDS))),
        )

    def log_mel(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(samples / 32768, FRAME, 256, window=self.window, return_complex=True)
        return (self.filters @ spectrum.abs().square() + 1e-4).log()

    def forward(self, samples: Tensor) -> dict[str, Tensor]:
        return {"odds": self.net(self.log_mel(samples[None])).softmax(1)[0]}


def speaker() -> Callable[[str], Tensor]:
    """Returns a function from a word to a clip of it, with a random pace, start and loudness."""
    voice = fuseline.compile(hf_hub_download(*VOICE))
    settings = Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_text("utf-8")
    numbers = json.loads(settings)["phoneme_id_map"]

    def say(word: str) -> Tensor:
        clip = torch.randn(RATE) * random.uniform(0, 0.01)
        if word:
            ids = torch.tensor([[numbers[sound][0] for sound in "_".join(f"^{WORDS[word]}.$")]])
            scales = torch.tensor([0.7, random.uniform(0.8, 1.3), 0.8])
            speech = voice(ids, torch.tensor([ids.size(1)]), scales).flatten()[:RATE]
            start = random.randint(0, RATE - len(speech))
            clip[start : start + len(speech)] += speech * random.uniform(0.3, 1)
        return (clip.clamp(-1, 1) * 32767).short()

    return say


def trained(say: Callable[[str], Tensor]) -> Spotter:
    model, repeats = Spotter(), 25
    features = model.log_mel(torch.stack([say(word) for word in list(WORDS) * repeats]))
    labels = torch.arange(len(WORDS)).repeat(repeats)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.net(features), labels).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    random.seed(0)
    say = speaker()
    fuseline.compile(trained(say), say("")).build(folder, "spotter")
    spot = compile_c(Path(__file__).with_suffix(".c"), folder, "spotter")

    signal = torch.cat([say(word) for word in ("go", "", "yes", "stop", "", "no")])
    print(subprocess.check_output([spot], input=signal.numpy().tobytes()).decode(), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/spot_keywords"))
