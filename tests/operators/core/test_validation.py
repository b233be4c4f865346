"""`solve` rejects invalid input before its first iteration, with a message that names the cause."""

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import operators, solve
from tests.helpers import generate_asymmetric_kernel, generate_mask, load_photo, simulate_kspace

X = load_photo(32)
IMAGE = X[0, 0].numpy()
MASK = generate_mask(32, 32)
FULL_KSPACE = simulate_kspace(IMAGE, 4, acceleration=1)


def insert_nan(x):
    x = x.clone()
    x[..., 5, 5] = torch.nan
    return x


def build_physics(forward, adjoint):
    return physics.LinearPhysics(A=lambda x, **_: forward(x), A_adjoint=lambda y, **_: adjoint(y))


def fail_if_called(x, sigma):
    raise AssertionError("The denoiser was called before the input was rejected.")


# Maps a pattern of the expected message to a function that builds the operator and y.
INVALID_PROBLEMS = {
    "NaN or infinite values at all its": lambda: (physics.Denoising(), X * torch.nan),
    "NaN or infinite values at observed": lambda: (physics.MRI(img_size=(32, 32)), insert_nan(X.repeat(1, 2, 1, 1))),
    "mask is all zeros": lambda: (operators.inpainting(0 * MASK), X),
    "Nothing is measured": lambda: (physics.Inpainting((1, 32, 32), 0 * X[0]), X),
    "mask has shape": lambda: (operators.inpainting(MASK[1:]), X),
    "1 or the same number of images": lambda: (operators.inpainting(generate_mask(2, 1, 32, 32)), X),
    "Threshold it": lambda: (operators.inpainting(IMAGE), X),
    "positive sum": lambda: (operators.blur(np.zeros((3, 3))), X),
    "kernel is all zeros": lambda: (physics.BlurFFT((1, 32, 32), torch.zeros(1, 1, 3, 3)), X),
    "larger than the image": lambda: (operators.blur(np.ones((41, 41))), X),
    "this image size": lambda: (physics.BlurFFT((1, 32, 31), generate_asymmetric_kernel(3, 3)), X),
    r"data has \(1, 32, 32, 1\)": lambda: (operators.inpainting(MASK), X.permute(0, 2, 3, 1)),
    "A tensor must be": lambda: (operators.inpainting(MASK), X[0, 0]),
    "axes=": lambda: (physics.Denoising(), load_photo(32, is_rgb=True)[0].numpy()),
    "is empty": lambda: (physics.Denoising(), np.zeros((0, 4))),
    "array of numbers": lambda: (physics.Denoising(), "photo.png"),
    "masked array": lambda: (physics.Denoising(), np.ma.masked_less(IMAGE, 0.5)),
    "not a deepinv operator": lambda: (X, physics.Denoising()),
    "image shape of Haze is unknown": lambda: (physics.Haze(), X),
    "is not 2 A": lambda: (build_physics(torch.abs, torch.abs), X),
    "not the adjoint": lambda: (build_physics(lambda x: x.roll(1, 2), lambda y: y.roll(1, 2)), X),
    "differs from": lambda: (build_physics(lambda x: x, lambda y: 1.5 * y), X),
    "2, 3 or 4": lambda: (operators.downsampling(2.5), X),
    "RGGB": lambda: (operators.demosaicing("RGB"), X),
    "mosaic has one channel": lambda: (operators.demosaicing(), load_photo(32, is_rgb=True)),
    "y is complex, but": lambda: (build_physics(lambda x: x.real, lambda y: y.real), IMAGE + 1j),
    "complex k-space is": lambda: (physics.MRI(img_size=(32, 32)), np.ones((2, 1, 32, 32), complex)),
    "no calibration region": lambda: (operators.mri(simulate_kspace(IMAGE, 4, calibration_width=2)), FULL_KSPACE),
    "not centred": lambda: (operators.mri(np.fft.ifftshift(FULL_KSPACE, (1, 2))), FULL_KSPACE),
    "maps for 1 coils": lambda: (physics.MultiCoilMRI(img_size=(32, 32)), FULL_KSPACE),
    "Give complex": lambda: (operators.mri(IMAGE), IMAGE),
    "exceeds the limit": lambda: (physics.Denoising(), torch.zeros(()).expand(1, 1, 20000, 20000)),
}


@pytest.mark.parametrize("message", INVALID_PROBLEMS)
def test_solve_rejects_invalid_problem_before_iterating(message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(*INVALID_PROBLEMS[message](), fail_if_called)


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": -1},
        {"sigma": np.nan},
        {"sigma": [1, 2]},
        {"sigma": "auto"},
        {"sigma": np.ones((31, 32))},
        {"sigma": operators.PoissonGaussian(-1)},
        {"sigma": operators.PoissonGaussian(1, offset=np.nan)},
        {"method": "fista"},
        {"strength": 0},
        {"tol": -1},
        {"max_iter": 0},
        {"max_iter": 2.5},
        {"seed": -1},
        {"start": X[..., 1:]},
        {"start": X * torch.nan},
        {"start": 1j * X},
    ],
    ids=str,
)
def test_solve_names_the_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        solve(physics.Denoising(), X, fail_if_called, **options)
