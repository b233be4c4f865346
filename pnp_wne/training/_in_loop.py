"""In-loop losses: the error of a complete unrolled solve, which trains both the prior and its schedules."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..modalities import MeasurementAnalysis, Modality
from ..operators import (
    PHOTO_STD,
    DataFidelity,
    NoiseEstimate,
    PoissonGaussian,
    Precision,
    WhiteNoise,
    compute_local_mean,
    crop_to_measurement,
    get_float64_device,
)
from ..planning import (
    SolveOptions,
    analyze_measurement,
    build_plan,
    get_default_step_count,
    normalize_simulated_problem,
)
from ..priors import WNE, Prior, Quality
from ..runtime import use_mixed_precision
from ..samplers import ADMM, HQS, Schedule, Splitting
from ..simulation import draw_log_uniform
from ._losses import log_mse_loss
from ._measurements import draw_optical_blur, simulate_measurement
from ._patches import Patches
from ._random import create_torch_generator, draw_normal_like
from ._trainer import LossTerm

# In pixels. The largest kernel must fit into the valid region that it leaves of a patch.
MIN_IN_LOOP_PATCH_SIZE = 64

# Probability of the method that `solve` would not select. A prior that is trained in only one fails in the other.
_ALTERNATIVE_METHOD_PROBABILITY = 0.15
# Some solves continue past the end of the schedule, which trains its last step to be stationary. Fast ones never do.
_EXTRA_STEP_PROBABILITY = 0.3
_EXTRA_STEP_COUNT = 2
# Probability of DPIR's schedule where HQS is the default. A prior that is trained only with its own schedules
# fails with those of other libraries.
_DPIR_PROBABILITY = 0.2
_DPIR_STEP_COUNT = 8
# In normalized units. The inner iteration limits are chosen for this level, whatever the actual one.
_TYPICAL_SIGMA = 0.02
# The floor of the log error is the square of this fraction of the scene's standard deviation.
_RELATIVE_ERROR_FLOOR = 0.04

# Photon counts are specified at the geometric mean of a patch's peak and its mean, so that point sources are well
# exposed as often as extended cells.
_MIN_PHOTON_COUNT = 0.12
_MAX_PHOTON_COUNT = 2000
# The prior matters most at low counts, so some batches are limited to them.
_LOW_LIGHT_PROBABILITY = 0.35
_MAX_LOW_LIGHT_PHOTON_COUNT = 10
# Probability that a patch is solved with a noise model that has the errors of an estimated one.
_ESTIMATED_NOISE_PROBABILITY = 0.65


class _UnrolledMethod(NamedTuple):
    """A splitting method and the number of steps to unroll, which may exceed the length of its schedule."""

    method: Splitting
    step_count: int


class _SolverInputs(NamedTuple):
    """The arguments of `build_plan`, other than the prior. Computing them synchronizes with the host."""

    modality: Modality[Any]
    analysis: MeasurementAnalysis
    fidelity: DataFidelity
    options: SolveOptions


class _ReconstructionTarget(NamedTuple):
    """What the result of a solve is compared with.

    Attributes:
        clean: The ground truth, shape (B, C, H, W).
        margin: The width in pixels of the border that is not scored.
        weight_maps: Broadcastable to (maps, B, 1, H, W). The loss is the mean of the losses under each map.
    """

    clean: Tensor
    margin: int
    weight_maps: Tensor


def _compute_reconstruction_loss(
    prior: Prior, inputs: _SolverInputs, step_count: int, target: _ReconstructionTarget
) -> Tensor:
    """Unroll `step_count` solver steps with the denoiser in mixed precision, and return the log squared error."""
    plan = build_plan(inputs.modality, inputs.analysis, prior, inputs.options, fidelity=inputs.fidelity)
    task = replace(plan.task, denoiser=use_mixed_precision(prior.device)(prior))
    x = replace(plan, task=task).run_unrolled(step_count)

    margin = target.margin
    interior = (..., slice(margin, x.shape[2] - margin), slice(margin, x.shape[3] - margin))
    mean_weights = target.weight_maps.mean((2, 3, 4), keepdim=True)
    floors = (_RELATIVE_ERROR_FLOOR * PHOTO_STD * inputs.analysis.problem.scale).square() * mean_weights.square()
    losses = [
        log_mse_loss((weights * x)[interior], (weights * target.clean)[interior], floor)
        for weights, floor in zip(target.weight_maps, floors, strict=True)
    ]
    return torch.stack(losses).mean()


def _draw_method(modality: Modality[Any], prior: Prior, rng: np.random.Generator) -> _UnrolledMethod:
    """Draw HQS or ADMM with the prior's schedule; usually the one that `solve` selects for the modality."""
    is_default_method = rng.random() > _ALTERNATIVE_METHOD_PROBABILITY
    default_method, alternative_method = (HQS, ADMM) if modality.default_method == "hqs" else (ADMM, HQS)
    method_class = default_method if is_default_method else alternative_method
    schedule_length = int(get_default_step_count(modality, prior, method_class()).mean().round())
    if schedule_length >= 10:
        # Fewer distinct lengths need fewer CUDA graphs, and a schedule varies smoothly with its length.
        schedule_length = 3 * round(schedule_length / 3)
    step_count = schedule_length
    if is_default_method and prior.quality != "fast" and rng.random() < _EXTRA_STEP_PROBABILITY:
        step_count += _EXTRA_STEP_COUNT
    return _UnrolledMethod(method=method_class(steps=schedule_length), step_count=step_count)


def _draw_dpir_method(noise_sigma: Tensor, rng: np.random.Generator) -> _UnrolledMethod:
    """Draw HQS with approximately the schedule of DPIR (Zhang et al., TPAMI 2021), for (B, 1, 1, 1) `noise_sigma`.

    At each denoiser level, it leaves more noise in the iterate than the fitted schedules do.
    """
    progress = torch.linspace(0, 1, _DPIR_STEP_COUNT, device=noise_sigma.device).view(-1, 1, 1, 1, 1)
    initial_sigma = draw_log_uniform(0.15, 0.3, rng)
    sigma = initial_sigma ** (1 - progress) * noise_sigma.clamp_min(0.003) ** progress
    gamma = draw_log_uniform(3.5, 6, rng) * (sigma / noise_sigma.clamp_min(0.01)).square()
    schedule = Schedule(
        sigma=sigma, gamma=gamma, carry=torch.zeros_like(sigma), steps=torch.full_like(noise_sigma, _DPIR_STEP_COUNT)
    )
    return _UnrolledMethod(method=HQS(schedule=schedule), step_count=_DPIR_STEP_COUNT)


def _draw_noise_sigma(patches: Patches, y: Tensor, noiseless_probability: float, rng: np.random.Generator) -> Tensor:
    """Draw the (B, 1, 1, 1) standard deviation of the noise to add to the measurement `y` of `patches`."""
    count = len(patches.std)
    # A prior that is not trained on strong noise mistakes it for texture, especially once upsampling has smoothed it.
    is_strongly_downsampled = y.shape[-1] < patches.exposures.shape[-1] // 2
    strong_noise_probability = 0.45 if is_strongly_downsampled else 0.06
    relative_sigmas = []
    for has_strong_noise in rng.random(count) < strong_noise_probability:
        if has_strong_noise:
            relative_sigmas.append(draw_log_uniform(0.5, 4, rng))
        else:
            max_relative_sigma = 0.7 if rng.random() < 0.3 else 0.25
            relative_sigmas.append(draw_log_uniform(0.015, max_relative_sigma, rng))
    is_noisy = rng.random(count) > noiseless_probability
    return patches.exposures.new_tensor(np.where(is_noisy, relative_sigmas, 0)).view_as(patches.std) * patches.std


def in_loop_loss(denoiser: WNE, patches: Patches, rng: np.random.Generator, quality: Quality = "default") -> LossTerm:
    """Build the loss of solving a random inverse problem with white Gaussian noise.

    Args:
        denoiser: The model to train. Gradients also reach those of its schedule tables that require them.
        patches: Clean patches of at least 64 pixels. Two channels are treated as a complex MRI image.
        rng: The source of the operator, the noise and the method.
        quality: The tier whose schedules the solver follows.

    Returns:
        A term that computes the mean log squared error of the reconstruction. For a blind denoiser the solver draws
        random noise, so a CUDA graph must not capture the term.
    """
    prior = Prior(denoiser, patches.std.device, quality=quality)
    solver_device = get_float64_device(patches.std.device)
    patches = Patches._make(tensor.to(solver_device) for tensor in patches)
    (clean,) = patches.exposures
    operator, y, noiseless_probability = simulate_measurement(clean, rng)
    sigma = _draw_noise_sigma(patches, y, noiseless_probability, rng)
    y = y + sigma.view(-1, *[1] * (y.ndim - 1)) * draw_normal_like(y, rng)
    modality, problem = normalize_simulated_problem(operator, y, clean.device)
    problem = problem.replace_scale(patches.std / PHOTO_STD)
    normalized_sigma = problem.normalize_sigma(sigma)

    trains_weights = any(weight.requires_grad for weight in denoiser.parameters())
    can_use_dpir = trains_weights and modality.default_method == "hqs" and not prior.needs_noise_injection
    if can_use_dpir and rng.random() < _DPIR_PROBABILITY:
        method, step_count = _draw_dpir_method(normalized_sigma, rng)
    else:
        method, step_count = _draw_method(modality, prior, rng)
    seed = int(rng.integers(2**31)) if prior.needs_noise_injection else 0

    # Inner iteration limits that depended on the actual noise would need a new CUDA graph for nearly every batch.
    typical_noise = NoiseEstimate(WhiteNoise(torch.full_like(normalized_sigma, _TYPICAL_SIGMA)))
    typical_analysis = analyze_measurement(modality, problem, typical_noise)
    actual_noise = NoiseEstimate(WhiteNoise(normalized_sigma))
    inputs = _SolverInputs(
        modality=modality,
        analysis=replace(typical_analysis, noise=actual_noise, precision=Precision(normalized_sigma)),
        fidelity=modality.build_fidelity(typical_analysis),
        options=SolveOptions(method=method, seed=seed),
    )
    margin = (problem.initial_image.shape[3] - crop_to_measurement(operator, problem.initial_image).shape[3]) // 2
    target = _ReconstructionTarget(clean=clean.contiguous(), margin=margin, weight_maps=clean.new_ones(1, 1, 1, 1, 1))
    return partial(_compute_reconstruction_loss, prior, inputs, step_count, target)


def _draw_exposure_parameters(clean: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw the photon count, the read noise in photons and a log error of the image scale: (3, B, 1, 1, 1)."""
    is_low_light = rng.random() < _LOW_LIGHT_PROBABILITY
    max_photon_count = _MAX_LOW_LIGHT_PHOTON_COUNT if is_low_light else _MAX_PHOTON_COUNT
    parameters = []
    for _ in range(len(clean)):
        photon_count = draw_log_uniform(_MIN_PHOTON_COUNT, max_photon_count, rng)
        read_std = rng.uniform(0, 3)
        if rng.random() >= 0.5:
            read_std = 0.0
        log_scale_error = rng.normal(0, 0.3)
        parameters.append([photon_count, read_std, log_scale_error])
    return clean.new_tensor(parameters).T[..., None, None, None]


def _perturb_noise_model(true_model: PoissonGaussian, background: Tensor, rng: np.random.Generator) -> PoissonGaussian:
    """Give most patches the typical errors of a noise model that is estimated from the data.

    The estimator overestimates the gain, and attributes the (B, 1, 1, 1) `background` to an offset and read noise.
    """
    count = len(background)
    errors = np.array([rng.normal(0.08, 0.1, count), *rng.uniform(0.4, 1, (2, count))])
    is_estimated = rng.random(count) < _ESTIMATED_NOISE_PROBABILITY
    perturbations = background.new_tensor(errors * is_estimated)[..., None, None, None]
    log_gain_error, offset_fraction, extra_read_noise = perturbations
    offset = offset_fraction * background
    read_variance = true_model.compute_variance(offset) + (0.25 * extra_read_noise * true_model.gain).square()
    return PoissonGaussian(gain=true_model.gain * log_gain_error.exp(), read=read_variance.sqrt(), offset=offset)


def _compute_weight_maps(clean: Tensor, gain: Tensor) -> Tensor:
    """Stack a uniform weight map and one that is about the inverse of the local photon noise level."""
    local_mean = compute_local_mean(clean, torch.ones_like(clean[:1, :1]))
    intensity = local_mean + 0.3 * clean.mean((1, 2, 3), keepdim=True) + gain
    relative_intensity = intensity / intensity.mean((1, 2, 3), keepdim=True)
    return torch.stack([torch.ones_like(intensity), relative_intensity.rsqrt()])


def photon_counting_loss(denoiser: WNE, patches: Patches, rng: np.random.Generator) -> LossTerm:
    """Build the loss of deblurring the photon counts of a random microscope or telescope.

    The loss averages the plain error and the error relative to the local noise level. With the plain error alone,
    dim sources near a bright one would have no influence.

    Args:
        denoiser: The model to train. Gradients also reach those of its schedule tables that require them.
        patches: Clean patches of at least 64 pixels. Negative values are clipped.
        rng: The source of the blur, the noise and the method.

    Returns:
        A term that computes the mean log squared error of the reconstruction.
    """
    prior = Prior(denoiser, patches.std.device)
    (clean,) = patches.exposures
    clean = clean.relu() + 1e-3 * patches.std
    operator = draw_optical_blur(len(clean), rng).to(clean.device)
    blurred = operator.A(clean).relu()
    photon_count, read_std, log_scale_error = _draw_exposure_parameters(clean, rng)
    gain = (blurred.amax((1, 2, 3), keepdim=True) * blurred.mean((1, 2, 3), keepdim=True)).sqrt() / photon_count
    # A camera that is built for counts below one photon has correspondingly less read noise.
    read_std = read_std * photon_count.sqrt().clamp_max(1)
    photons = torch.poisson(blurred / gain, create_torch_generator(clean, rng))
    y = gain * (photons + read_std * draw_normal_like(blurred, rng))

    modality, problem = normalize_simulated_problem(operator, y, clean.device)
    problem = problem.replace_scale(problem.scale.lerp(patches.std / PHOTO_STD, 0.3) * log_scale_error.exp())
    true_model = PoissonGaussian(gain=gain, read=gain * read_std)
    assumed_model = _perturb_noise_model(true_model, clean.amin((1, 2, 3), keepdim=True), rng)
    normalized_model = PoissonGaussian(
        gain=problem.normalize_sigma(assumed_model.gain),
        read=problem.normalize_sigma(assumed_model.read),
        offset=problem.normalize_value(assumed_model.offset),
    )
    analysis = analyze_measurement(modality, problem, NoiseEstimate(normalized_model))

    method, step_count = _draw_method(modality, prior, rng)
    inputs = _SolverInputs(
        modality=modality,
        analysis=analysis,
        fidelity=modality.build_fidelity(analysis),
        options=SolveOptions(method=method),
    )
    target = _ReconstructionTarget(
        clean=clean.contiguous(),
        margin=(clean.shape[3] - y.shape[3]) // 2,
        weight_maps=_compute_weight_maps(clean, gain),
    )
    return partial(_compute_reconstruction_loss, prior, inputs, step_count, target)
