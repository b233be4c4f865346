"""The selection of a modality for an operator."""

import numpy as np
import pytest
import torch
from deepinv import physics

from pnp_wne import operators, simulation, solve
from pnp_wne.modalities import _registry, register_modality, select_modality
from tests.helpers import (
    OPERATOR_NAMES,
    generate_mask,
    load_photo,
    normalize_test_problem,
    plan_solve,
    randn,
    simulate_kspace,
    simulate_problem,
    wrap_as_generic,
)

EXPECTED_MODALITY_NAMES = {
    "denoising": "Denoising",
    "inpainting": "Inpainting",
    "gain": "Inpainting",
    "periodic blur": "Deconvolution",
    "circular blur": "Deconvolution",
    "open blur": "Deconvolution",
    "reflected blur": "Deconvolution",
    "replicated row blur": "Deconvolution",
    "zero-padded blur": "Deconvolution",
    "periodic downsampling": "SuperResolution",
    "decimation": "SuperResolution",
    "open downsampling": "SuperResolution",
    "mosaic": "Inpainting",
    "mri": "MRI",
    "coils": "MRI",
    "composed": "Generic",
    "plain coils": "Generic",
    "stacked": "Generic",
}


def get_modality_name(operator, y):
    """Return the class name of the modality that `solve` uses for `operator`."""
    return type(plan_solve(operator, y, sigma=0.02).modality).__name__


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_2d_operator_selects_the_expected_modality(name):
    operator, y, _ = simulate_problem(name, 16)
    assert get_modality_name(operator, y) == EXPECTED_MODALITY_NAMES[name]


@pytest.mark.parametrize("name", ["denoising", "inpainting", "periodic blur"])
def test_detected_structure_selects_the_modality_of_the_wrapped_operator(name):
    operator, y, _ = simulate_problem(name, 24)
    assert get_modality_name(wrap_as_generic(operator), y) == EXPECTED_MODALITY_NAMES[name]


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (operators.blur(torch.ones(1, 1, 3, 3, 3) / 27), "VolumeDeconvolution"),
        (physics.Inpainting((1, 6, 12, 12), generate_mask(1, 6, 12, 12)), "Inpainting"),
        (physics.Denoising(), "Denoising"),
    ],
    ids=["blur", "mask", "identity"],
)
def test_3d_operator_selects_the_expected_modality(operator, expected):
    assert get_modality_name(operator, operator.A(randn(1, 1, 6, 12, 12))) == expected


def test_cartesian_and_non_cartesian_kspace_select_mri():
    kspace = simulate_kspace(load_photo(32)[0, 0].numpy(), 3)
    assert get_modality_name(operators.mri(kspace), kspace) == "MRI"

    trajectory = simulation.build_trajectory((16, 16), 0.5)
    samples = randn(1, *trajectory.shape[:-1], dtype=torch.complex64).numpy()
    operator = operators.mri(samples, trajectory=trajectory, size=16, maps=np.ones((1, 16, 16)))
    assert get_modality_name(operator, samples) == "MRI"


def test_registered_modality_takes_precedence_for_the_operators_that_it_accepts(monkeypatch):
    monkeypatch.setattr(_registry, "_MODALITIES", list(_registry._MODALITIES))
    operator, y, _ = simulate_problem("inpainting", 24)
    linear_operator = normalize_test_problem(operator, y).operator
    assert solve(operator, y).method == "admm"

    @register_modality
    class InpaintingByHQS(type(select_modality(linear_operator))):
        default_method = "hqs"

    assert type(select_modality(linear_operator)) is InpaintingByHQS
    assert solve(operator, y).method == "hqs"
    blur, blurred, _ = simulate_problem("periodic blur", 16)
    assert get_modality_name(blur, blurred) == "Deconvolution"


def test_operator_without_a_modality_raises_an_error_with_the_remedy():
    with pytest.raises(TypeError, match="register_modality"):
        select_modality(object())
