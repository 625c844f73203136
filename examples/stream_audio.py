"""Builds a streaming audio effect as a C library, and runs it from `stream_audio.c`.

The model is a stack of causal convolutions. Each keeps the end of its input in a buffer, so a
signal may arrive in blocks of any length, and gives what the whole signal would give at once.

    python examples/stream_audio.py [FOLDER]
"""

import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import fuseline
from c_program import compile_c

CHANNELS, LAYERS, MOST_FRAMES = 16, 6, 512


class CausalLayer(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(CHANNELS, CHANNELS, 3, dilation=dilation)
        self.history = nn.Buffer(torch.zeros(1, CHANNELS, 2 * dilation))

    def forward(self, x: Tensor) -> Tensor:
        window = torch.cat([self.history, x], -1)
        self.history.copy_(window[..., x.shape[-1] :])
        return x + self.convolution(window).tanh()


class Effect(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [CausalLayer(2**level) for level in range(LAYERS)]
        self.layers = nn.Sequential(nn.Conv1d(1, CHANNELS, 1), *layers, nn.Conv1d(CHANNELS, 1, 1))

    def forward(self, samples: Tensor) -> Tensor:
        return self.layers(samples[None, None])[0, 0]


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = Effect().eval().requires_grad_(False)
    frames = torch.export.Dim("frames", min=1, max=MOST_FRAMES)
    program = fuseline.compile(model, dynamic_shapes={"samples": {0: frames}})
    built = program.build(folder, "effect", example_inputs=torch.zeros(128))
    print(f"a context takes {built.context_bytes} bytes, and a run {built.stack_bytes} of stack")

    player = compile_c(Path(__file__).with_suffix(".c"), folder, "effect")

    signal = torch.sin(torch.arange(48000) * (2 * torch.pi * 440 / 48000))
    whole = model(signal)
    for block in (1, 64, 333, MOST_FRAMES):
        raw = subprocess.check_output([player, str(block)], input=signal.numpy().tobytes())
        streamed = torch.frombuffer(bytearray(raw), dtype=torch.float32)
        torch.testing.assert_close(streamed, whole)
        print(f"blocks of {block}: within {(streamed - whole).abs().max():.0e} of eager's signal")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/stream_audio"))
