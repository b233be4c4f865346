"""Selection and estimation of the noise model for image-domain data: masked, blurred or downsampled images.

Every estimate is a `PoissonGaussian` in normalized units. White noise has a gain of zero, and spatially varying noise
has a gain of zero and a map as its read noise.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ._features import NoiseFeatures, extract_noise_features
from ._kernel_error import compute_kernel_error_map
from ._models import NoiseMap, NoiseModel, PoissonGaussian, WhiteNoise
from ._network import MODEL_KINDS, SPATIAL_KNOT_COUNT, NoiseNetwork, NoisePrediction, load_bundled_network
from ._patch_grid import PatchGrid
from ._variance_fit import VarianceModelFits, compute_mean_log_variance

# Over all channels. More patches do not change the estimate.
_MAX_PATCH_COUNT = 6000
# A small image gets fewer patches, so that the estimate does not dominate the time of its solve.
_PIXELS_PER_PATCH = 160
_MIN_PATCH_COUNT = 400
# Of a volume, at least this many planes are analyzed.
MIN_PLANE_COUNT = 6
# A smaller image does not determine a noise map.
_MIN_PIXEL_COUNT_FOR_MAP = 48 * 48
# Size of the windows for local means, in pixels per axis.
_LOCAL_WINDOW_SIZE = 7
# Blurred dark detail can be darker than its local mean by this multiple of the spread of the lowest local means.
_DETAIL_DEPTH_FACTOR = 8
# In a smooth region, the power at the highest frequencies is at most this multiple of the noise variance, or the
# second value in normalized units.
_MAX_SMOOTH_POWER_RATIO = 4
_MAX_SMOOTH_POWER = 0.02**2
# Added to the logit of white noise, which is the fastest to solve for, and loses little to a barely likelier model.
_WHITE_NOISE_LOGIT_BIAS = 0.5
# Channels share one variance if the largest is below this multiple of the smallest, plus a negligible variance.
_MAX_CHANNEL_VARIANCE_RATIO = 1.7
_NEGLIGIBLE_VARIANCE = 0.002**2
# A kernel error that adds less than this fraction to the noise variance is distributed uniformly.
_MIN_KERNEL_ERROR_FRACTION_FOR_MAP = 0.5
# Variances within this ratio give a better reconstruction when they are treated as equal.
_MAX_UNIFORM_VARIANCE_RATIO = 1.4


def _build_patch_grid(image: Tensor, weights: Tensor) -> PatchGrid | None:
    """Build a grid whose patch count suits the size of the (C, H, W) `image`; None if too little is observed."""
    patch_count = min(image[0].numel() / _PIXELS_PER_PATCH, _MAX_PATCH_COUNT / len(image))
    return PatchGrid.from_weights(weights, max(_MIN_PATCH_COUNT, round(patch_count)))


def estimate_noise_floor(planes: Tensor, gains: Tensor, *, require_smooth_region: bool = False) -> Tensor:
    """Estimate white noise from the patches of lowest variance: the 5% quantile of the network's predictions.

    Args:
        planes: Data in normalized units, shape (planes, H, W).
        gains: Mask weight of each entry, zero if it is unusable. Shape (planes, H, W).
        require_smooth_region: Give no estimate for data that is textured throughout, where it can be far too low.

    Returns:
        The scalar standard deviation, or infinity if there is no estimate.
    """
    stride = max(1, len(planes) * _MIN_PATCH_COUNT // _MAX_PATCH_COUNT) | 1
    planes = planes[::stride]
    grid = _build_patch_grid(planes, gains[::stride])
    if grid is None:
        return planes.new_full((), torch.inf)
    features = extract_noise_features(planes, grid, None, amplifies_noise=True)
    prediction: NoisePrediction = load_bundled_network(NoiseNetwork, planes.device)(features)
    log_variance = prediction.log_variance[features.valid_mask].quantile(0.05)
    if require_smooth_region:
        max_smooth_power = (_MAX_SMOOTH_POWER_RATIO * log_variance.exp()).clamp_min(_MAX_SMOOTH_POWER)
        log_variance = log_variance.masked_fill(
            features.reference_log_variance.min().exp() > max_smooth_power, torch.inf
        )
    return (log_variance / 2).exp().to(planes)


def select_observed_planes(weights: Tensor, max_count: int) -> Tensor:
    """Return the indices of at most `max_count` evenly spaced planes in which (C, D, H, W) `weights` are not all 0."""
    (observed_indices,) = weights.flatten(2).any(2).any(0).nonzero(as_tuple=True)
    plane_count = min(len(observed_indices), max_count)
    return observed_indices[((torch.arange(plane_count) + 0.5) * len(observed_indices) / plane_count).long()]


def _concatenate_planes(volume: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Stack evenly spaced observed planes of a (C, D, H, W) `volume` vertically into one image, with its weights.

    A row of zero weight separates the planes, so that no fully observed patch spans two of them.
    """
    affordable_count = _MAX_PATCH_COUNT * _PIXELS_PER_PATCH // volume[0, 0].numel()
    indices = select_observed_planes(weights, max(MIN_PLANE_COUNT, affordable_count))
    image = functional.pad(volume[:, indices], (0, 0, 0, 1)).flatten(1, 2)
    image_weights = functional.pad(weights[:, indices], (0, 0, 0, 1)).flatten(1, 2)
    return image, image_weights


def _select_model_kind(prediction: NoisePrediction, allow_map: bool) -> str:
    """Return the entry of `MODEL_KINDS` with the highest logit, averaged over the channels."""
    logits = prediction.kind_logits.mean(0)
    logits[MODEL_KINDS.index("white")] += _WHITE_NOISE_LOGIT_BIAS
    if not allow_map:
        logits[MODEL_KINDS.index("map")] = -torch.inf
    return MODEL_KINDS[int(logits.argmax())]


def _has_equal_channel_variances(variances: Tensor) -> bool:
    """Return whether the channels' `variances` are close enough, or small enough, to be replaced by one value."""
    if len(variances) == 1:
        return True
    return bool(variances.amax() < _MAX_CHANNEL_VARIANCE_RATIO * variances.amin() + _NEGLIGIBLE_VARIANCE)


def _build_gaussian_model(sigma: Tensor) -> PoissonGaussian:
    """Return the model with no Poisson component and the (C or 1, H or 1, W or 1) standard deviation `sigma`."""
    zero = sigma.new_zeros(1, 1, 1)
    return PoissonGaussian(gain=zero, read=sigma, offset=zero)


def _build_white_model(prediction: NoisePrediction, features: NoiseFeatures, image: Tensor) -> PoissonGaussian:
    """Return Gaussian noise with one standard deviation for each channel of `image`, or one for all."""
    variances = compute_mean_log_variance(prediction.log_variance, features).exp().to(image)[..., None]
    if _has_equal_channel_variances(variances):
        variances = variances.mean(0, keepdim=True)
    return _build_gaussian_model(variances.sqrt())


def _build_map_model(fits: VarianceModelFits, image: Tensor) -> PoissonGaussian:
    """Return Gaussian noise with a standard deviation for each pixel of `image`, per channel or for all."""
    log_variance = fits.knot_log_variance.to(image).view(1, -1, SPATIAL_KNOT_COUNT, SPATIAL_KNOT_COUNT)
    if _has_equal_channel_variances(fits.constant_variance.to(image)):
        log_variance = log_variance.mean(1, keepdim=True)
    log_sigma = functional.interpolate(log_variance / 2, image.shape[1:], mode="bilinear", align_corners=True)
    return _build_gaussian_model(log_sigma[0].exp_())


def _estimate_black_level(plane: Tensor, usable: Tensor, gain: Tensor, lower_bound: Tensor) -> Tensor:
    """Estimate the offset of one (H, W) plane with shot noise, given a float mask of its `usable` pixels.

    The variance cannot separate an offset from read noise. It gives only a `lower_bound`, the brightness at which it
    would reach zero. A dark background gives more: it is a plateau among the lowest local means. Where those differ by
    more than their noise, the darkest regions are detail, which deconvolution can make darker still.
    """
    window_size = min(_LOCAL_WINDOW_SIZE, *plane.shape)
    masked_means = functional.avg_pool2d((plane * usable)[None], window_size)
    usable_fractions = functional.avg_pool2d(usable[None], window_size)
    local_means = (masked_means / usable_fractions.clamp_min(1e-9))[usable_fractions >= 0.5 * usable_fractions.max()]
    first_percentile, tenth_percentile = local_means.sort().values[[len(local_means) // 100, len(local_means) // 10]]
    spread = tenth_percentile - first_percentile
    local_sigma = (gain * (tenth_percentile - lower_bound)).nan_to_num(0).relu().sqrt() / window_size
    detail_depth = _DETAIL_DEPTH_FACTOR * (spread - 2 * local_sigma).relu()
    return torch.maximum(first_percentile - spread - detail_depth, lower_bound).minimum(first_percentile)


def _build_poisson_model(fits: VarianceModelFits, image: Tensor, usable: Tensor) -> PoissonGaussian:
    """Convert the affine variance model to a gain, a read noise and an offset, each of shape (C, 1, 1)."""
    gain = fits.slope.to(image)[..., None]
    min_brightness = fits.min_brightness.to(image)[..., None]
    intercept = fits.intercept.to(image)[..., None]
    lower_bounds = (min_brightness - intercept / gain).flatten()
    black_levels = [
        _estimate_black_level(*arguments) for arguments in zip(image, usable, gain.flatten(), lower_bounds, strict=True)
    ]
    offset = torch.stack(black_levels).view(-1, 1, 1)
    read_variance = (intercept + gain * (offset - min_brightness)).relu()
    return PoissonGaussian(gain=gain, read=read_variance.sqrt(), offset=offset)


def _build_model(
    kind: str, prediction: NoisePrediction, features: NoiseFeatures, image: Tensor, usable: Tensor
) -> PoissonGaussian:
    """Fit the model of the given `kind`. A Poisson model whose gain would be zero is replaced by white noise."""
    if kind != "white":
        fits = VarianceModelFits.from_log_variance(prediction.log_variance, features)
        if kind == "map":
            return _build_map_model(fits, image)
        if (fits.slope > 0).any():
            return _build_poisson_model(fits, image, usable)
    return _build_white_model(prediction, features, image)


def _is_shot_noise_negligible(intensity: Tensor, total_variances: Tensor, usable: Tensor) -> bool:
    """Return whether white noise can replace a Poisson model, given the `intensity` above the black level.

    If the total variance is nearly uniform, the Poisson model contributes only its black level. That matters only to
    an image whose background lies at that level.
    """
    intensity = intensity[usable > 0]
    total_variances = total_variances[usable > 0]
    is_uniform = total_variances.max() < _MAX_UNIFORM_VARIANCE_RATIO * total_variances.min()
    return bool(is_uniform and intensity.median() > intensity.std() / 2)


def add_kernel_error(
    model: PoissonGaussian, image: Tensor, usable: Tensor, kernel: Tensor, variance: Tensor
) -> PoissonGaussian:
    """Increase the read noise of a model to cover the error of a blur kernel.

    Args:
        model: The model of the sensor's noise, from `estimate_independent_noise`.
        image: Data in normalized units, shape (C, H, W).
        usable: 1 at the usable entries and 0 elsewhere, with the shape of `image`.
        kernel: The specified kernel, shape (C or 1, h, w).
        variance: The scalar variance of the white noise that is equivalent to the error.

    Returns:
        The model. If the error is large and the image is sparse, its read noise is a map.
    """
    intensity = image - model.offset
    variances = model.gain * intensity + model.read.square()
    mean_variance = (variances * usable).sum() / usable.sum()
    if variance > _MIN_KERNEL_ERROR_FRACTION_FOR_MAP * mean_variance:
        variance = variance * compute_kernel_error_map(image, kernel)
        if model.gain.any() and _is_shot_noise_negligible(intensity, variances + variance, usable):
            model = _build_gaussian_model(mean_variance.sqrt().view(1, 1, 1))
    return PoissonGaussian(gain=model.gain, read=(model.read.square() + variance).sqrt(), offset=model.offset)


def estimate_independent_noise(
    image: Tensor, gains: Tensor, kernel: Tensor | None, amplifies_noise: bool
) -> tuple[PoissonGaussian, Tensor]:
    """Select and fit a model of noise that is independent between the pixels of one image or volume.

    The noise network predicts the variance of each patch and the kind of model: white, Poisson-Gaussian, or a spatial
    map.

    Args:
        image: Data in normalized units, shape (C, H, W) or (C, D, H, W).
        gains: Mask weight of each entry, zero if it is unusable. It has the shape of `image`.
        kernel: Blur kernel of a 2-D image, shape (C or 1, h, w); or None.
        amplifies_noise: Whether the reconstruction amplifies noise that the estimate misses, as deconvolution does.

    Returns:
        The model, whose parameters have shape (C or 1, 1, 1), or (C or 1, H, W) for a map of read noise; and a tensor
        of two probabilities: that the noise is spatially correlated, and that the estimate degrades the
        reconstruction. All values are zero if the data is constant, or too few entries are usable.
    """
    is_volume = image.ndim == 4
    if is_volume:
        image, gains = _concatenate_planes(image, gains)
    grid = _build_patch_grid(image, gains)
    if grid is None or not grid.has_variation(image):
        return _build_gaussian_model(image.new_zeros(1, 1, 1)), image.new_zeros(2)

    features = extract_noise_features(image, grid, kernel, amplifies_noise)
    prediction: NoisePrediction = load_bundled_network(NoiseNetwork, image.device)(features)
    kind = _select_model_kind(prediction, allow_map=not is_volume and image[0].numel() >= _MIN_PIXEL_COUNT_FOR_MAP)
    model = _build_model(kind, prediction, features, image, (gains != 0).to(image))
    probabilities = torch.stack([prediction.correlation_logit.mean(), prediction.failure_logit.mean()]).sigmoid()
    return model, probabilities.to(image)


def _stack_broadcast(tensors: Sequence[Tensor]) -> Tensor:
    """Broadcast `tensors` to a common shape, and stack them along a new first axis."""
    return torch.stack(torch.broadcast_tensors(*tensors))


def merge_noise_models(models: Sequence[PoissonGaussian]) -> NoiseModel:
    """Combine the models of single images into the simplest type of model that describes the whole batch.

    Args:
        models: The result of `estimate_independent_noise` for each image.

    Returns:
        `PoissonGaussian` if any gain is nonzero; otherwise `WhiteNoise` if every image has a single standard
        deviation; otherwise `NoiseMap`. The parameters have a leading batch axis.
    """
    gain = _stack_broadcast([model.gain for model in models])
    read = _stack_broadcast([model.read for model in models])
    if gain.any():
        return PoissonGaussian(gain=gain, read=read, offset=_stack_broadcast([model.offset for model in models]))
    if read[0].numel() == 1:
        return WhiteNoise(read)
    return NoiseMap(read)
