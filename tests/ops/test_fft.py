"""Fourier transforms, by each of their methods, and spectrograms."""

import pytest
import torch

import fuseline
from built import Library
from lines import check_line
from support import assert_same_values, cases, check, kernels_of, sample

# Powers of two, small and large radices, Bluestein's primes, and lengths that take four steps.
LENGTHS = 1, 2, 3, 8, 15, 49, 64, 121, 23 * 19, 400, 29, 127, 1009, 4096, 90 * 100, 2**15, 10007


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@cases("""
    torch.fft.fft(x), torch.fft.ifft(t, dim=1), torch.fft.fft(x, 9, 0, "ortho"), torch.fft.fft(v, 4)
    torch.fft.rfft(x), torch.fft.rfft(t, 7, 1, "forward"), torch.fft.ihfft(m), torch.fft.hfft(m, 9)
    torch.fft.irfft(torch.complex(x, t)), torch.fft.irfft(torch.complex(x, t).conj(), 7, 1)
    torch.fft.fft2(x), torch.fft.ifftn(t, (3, 8), (2, 0)), torch.fft.rfft2(c), torch.fft.irfftn(x)
    torch.fft.fftshift(torch.fft.fft(x)), torch.fft.ifftshift(m, 1), torch.fft.rfft(i)
    torch.stft(q.flatten(2)[0], 16, 4, window=m.flatten()[:16] / 4, return_complex=True)
    torch.stft(x.flatten(), 12, 5, 6, v, center=False, normalized=True, return_complex=True)
    torch.istft(torch.complex(x, t), 8, 2, window=torch.hamming_window(8, dtype=x.dtype), length=9)
""")
def test_transforms(line, dtype):
    check_line(line, dtype)


def assert_close_to_exact(got, function, *inputs):
    """The error of a transform is relative to its largest term, and not to each."""
    want = function(*(x.cdouble() if x.is_complex() else x.double() for x in inputs))
    assert got.shape == want.shape
    assert (got - want).abs().max() <= 8 * torch.finfo(got.dtype).eps * want.abs().max()


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("length", LENGTHS)
def test_lengths(length):
    batch = 19 if length < 2000 else 2
    z = sample(batch, length, dtype=torch.complex64)
    for function, x in (
        (torch.fft.ifft, z),
        (torch.fft.rfft, z.real.clone()),
        (lambda z: torch.fft.irfft(z, length), z),
    ):
        assert_close_to_exact(fuseline.compile(function, strict=True)(x), function, x)


@pytest.mark.parametrize("length", [360, 509, 12000])
def test_float64_has_its_own_accuracy(length):
    z = sample(3, length, dtype=torch.complex128)
    assert_close_to_exact(fuseline.compile(torch.fft.fft, strict=True)(z), torch.fft.fft, z)


def test_a_signal_that_is_not_finite_spoils_no_other():
    x = sample(20, 64)
    x[3, 5], x[4, 0] = float("nan"), float("inf")
    finite = fuseline.compile(torch.fft.rfft, strict=True)(x).isfinite().all(1)
    assert finite.tolist() == x.isfinite().all(1).tolist()


def test_a_window_that_leaves_gaps_is_refused_as_in_eager():
    def invert(z):
        return torch.istft(z, 8, 8, window=torch.hann_window(8), center=False)

    z = sample(5, 4, dtype=torch.complex64)
    for run in (invert, fuseline.compile(invert, strict=True)):
        with pytest.raises(RuntimeError, match="window"):
            run(z)


def test_a_transform_takes_in_what_surrounds_it():
    def power(x, window):
        return torch.fft.rfft(x * window).abs().square()

    inputs = sample(300, 256) / 16, sample(256)
    check(power, *inputs)
    assert len(kernels_of(power, *inputs)) <= 3


def test_one_library_takes_signals_of_any_length(tmp_path):
    window = torch.hann_window(64) / 8

    def spectrogram(x):
        return torch.stft(x, 64, 16, window=window, return_complex=True).abs()

    samples = torch.export.Dim("samples", min=64, max=4000)
    fuseline.compile(spectrogram, sample(500), dynamic_shapes=({0: samples},)).build(tmp_path)
    library = Library(tmp_path, threads=2)
    for x in map(sample, (64, 333, 4000)):
        assert_same_values(library(x, samples=len(x)), spectrogram(x))
