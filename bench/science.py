"""Times signals, small linear algebra and derivatives against eager PyTorch, small and large.

usage: science.py [NAME ...] [--threads 2]
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from families import Family, Sizes, Work, of, same, sweep

FRAMES = (4, 400), (1000, 512)
SIGNALS = (1, 4000), (16, 160_000)


def complex_of(x: Tensor) -> Tensor:
    return torch.complex(x, torch.randn_like(x))


def spectrum(x: Tensor) -> Tensor:
    return torch.fft.rfft(x)


WINDOW, FILTERS = torch.hann_window(400), torch.rand(80, 201)


def stft(x: Tensor) -> Tensor:
    return torch.stft(x, 400, 160, window=WINDOW, return_complex=True)


def rotary(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def definite(x: Tensor) -> Tensor:
    return x @ x.mT + torch.eye(x.size(-1))


def kalman(covariance: Tensor, motion: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    half = covariance.size(-1) // 2
    predicted = motion @ covariance @ motion.mT + covariance
    gain = predicted[..., :half] @ torch.linalg.inv(predicted[..., :half, :half])
    state = motion @ state
    return state - gain @ state[..., :half, :], predicted - gain @ predicted[..., :half, :]


def matrices(name: str, work: Work, *makers: Callable[[Tensor], Tensor]) -> dict[str, Family]:
    return {f"{name} {n}×{n}": of(work, ((16, n, n), (10_000, n, n)), *makers) for n in (3, 5, 8)}


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(a)
    return values, vectors.abs()


def svd(a: Tensor) -> tuple[Tensor, Tensor]:
    left, values, right = torch.linalg.svd(a)
    return values, left @ right


def derivative(take: Callable[[nn.Module], Work], sizes: tuple[Sizes, Sizes]) -> Family:
    def make(x: Tensor) -> tuple[Work, tuple[Tensor, ...]]:
        layers = nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        return take(nn.Sequential(*layers)), (x,)

    return Family(make, *sizes)


def forces(net: nn.Module) -> Work:
    @torch.enable_grad()
    def of_positions(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return -torch.autograd.grad(net(x[:, None] - x).sum(), x)[0]

    return of_positions


FAMILIES = {
    "rfft": of(torch.fft.rfft, FRAMES),
    "irfft": of(torch.fft.irfft, FRAMES, spectrum),
    "fft": of(torch.fft.fft, ((1, 256), (500, 2048)), complex_of),
    "long fft": of(torch.fft.fft, ((4096,), (1 << 20,)), complex_of),
    "prime fft": of(torch.fft.fft, ((2, 127), (200, 1009)), complex_of),
    "fft2": of(torch.fft.fft2, ((32, 32), (8, 256, 256)), complex_of),
    "rfft2": of(torch.fft.rfft2, ((3, 28, 28), (3, 720, 1280))),
    "fft convolution": of(
        lambda x, k: torch.fft.irfft(torch.fft.rfft(x, 2 * x.size(-1)) * k)[..., : x.size(-1)],
        ((8, 128), (256, 4096)),
        same,
        lambda x: torch.fft.rfft(x, 2 * x.size(-1)),
    ),
    "stft": of(stft, SIGNALS),
    "istft": of(lambda z: torch.istft(z, 400, 160, window=WINDOW), SIGNALS, stft),
    "log-mel": of(lambda x: (FILTERS @ stft(x).abs().square()).clamp(min=1e-10).log(), SIGNALS),
    "rotary": of(
        rotary, ((1, 8, 1, 64), (4, 16, 512, 64)), same, lambda x: complex_of(x[0, 0, :, ::2])
    ),
    "complex matmul": of(torch.matmul, ((16, 16), (512, 512)), complex_of, complex_of),
    **matrices("solve", torch.linalg.solve, definite, lambda x: x[..., 0]),
    **matrices("inverse", torch.linalg.inv, definite),
    **matrices("Cholesky", torch.linalg.cholesky, definite),
    **matrices("determinant", torch.linalg.det),
    **matrices("QR", lambda a: tuple(torch.linalg.qr(a))),
    **matrices("eigh", eigh, definite),
    **matrices("SVD", svd),
    "Kalman step": of(kalman, ((6, 6), (10_000, 6, 6)), definite, same, lambda x: x[..., :1]),
    "forces": derivative(forces, ((8, 3), (200, 3))),
    "Hessians": derivative(lambda net: torch.vmap(torch.func.hessian(net)), ((8, 3), (4000, 3))),
}

if __name__ == "__main__":
    sweep("science", FAMILIES, __doc__)
