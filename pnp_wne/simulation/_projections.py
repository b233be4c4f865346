"""CT measurements from a ray-driven projector that shares no code with the one that solves."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def simulate_projections(
    image: Tensor,
    angles: Tensor,
    detector_count: int,
    *,
    oversampling: int = 2,
    center: float | None = None,
    source_distance: float = math.inf,
) -> Tensor:
    """Integrate a finely sampled image along the rays of `operators.tomography`, by bilinear interpolation.

    Args:
        image: The attenuation per detector column, shape (oversampling * size, oversampling * size). Its mean over
            blocks of `oversampling` pixels is the image that a reconstruction should recover.
        angles: The rotation of each view in radians.
        detector_count: Number of detector columns. Each averages `oversampling` rays.
        oversampling: The number of pixels of `image` per detector column.
        center: The column onto which the rotation axis projects; by default `detector_count // 2`.
        source_distance: The distance of a fan beam's source from the axis, in detector columns. The detector passes
            through the axis.

    Returns:
        The line integrals, shape (angles, detector_count).
    """
    size = len(image) // oversampling
    center = detector_count // 2 if center is None else center
    positions = (torch.arange(detector_count * oversampling) + 0.5) / oversampling - 0.5 - center
    half_length = math.ceil(oversampling * (size / math.sqrt(2) + 1))
    depths = torch.arange(-half_length, half_length + 1) / oversampling
    # In the frame of the detector, a ray's lateral position grows linearly with its distance from the source.
    lateral = positions[:, None] * (1 + depths / source_distance)
    step_lengths = (1 + (positions / source_distance).square()).sqrt() / oversampling
    views = []
    for angle in angles.tolist():
        columns = lateral * math.cos(angle) + depths * math.sin(angle)
        rows = depths * math.cos(angle) - lateral * math.sin(angle)
        grid = (torch.stack([columns, rows], -1) + size // 2 + 0.5) * (2 / size) - 1
        samples = functional.grid_sample(image[None, None], grid[None].to(image), align_corners=False)
        views.append((samples[0, 0].sum(1) * step_lengths).view(detector_count, oversampling).mean(1))
    return torch.stack(views)
