"""Initial models: a randomly initialized backbone, or a grayscale U-Net expanded to more channels."""

import copy
from collections.abc import Sequence

import torch

from .. import backbones
from ..priors import WNE

# The U-Net rearranges each 2 x 2 block of a channel into 4 planes, and appends 2 planes for the noise level.
_PLANES_PER_CHANNEL = 4
_NOISE_PLANE_COUNT = 2


def build_untrained_denoiser(name: str, channels: int, **options: object) -> WNE:
    """Build a randomly initialized denoiser that records its architecture, so that a saved file can be loaded alone.

    Args:
        name: One of `backbones.NAMES`.
        channels: The number of image channels.
        **options: JSON-serializable arguments of the backbone.

    Returns:
        The backbone, wrapped in `WNE`.
    """
    denoiser = WNE(backbones.build(name, channels, **options), channels=channels)
    denoiser.architecture = {"name": name, "channels": channels, **options}
    return denoiser


def expand_channels(grayscale_denoiser: WNE, direction: Sequence[float]) -> WNE:
    """Initialize a multichannel U-Net from a trained grayscale one.

    The new backbone treats the component of its input along `direction` as the grayscale image. The weights that
    read the orthogonal components are random, and those that write them are zero.

    Args:
        grayscale_denoiser: A denoiser with a single-channel "unet" backbone. It is not modified.
        direction: One weight for each channel of the result, of any norm; `[1, 1, 1]` for RGB.

    Returns:
        A denoiser with `len(direction)` channels and copies of the schedules and the training record.
    """
    options = {key: value for key, value in grayscale_denoiser.architecture.items() if key not in ("name", "channels")}
    denoiser = build_untrained_denoiser("unet", len(direction), **options)
    backbone = denoiser.get_submodule("backbone")
    weights = dict(grayscale_denoiser.get_submodule("backbone").state_dict())

    unit_direction = torch.nn.functional.normalize(torch.tensor(direction, dtype=torch.float32), dim=0)
    embedding = torch.kron(unit_direction[:, None], torch.eye(_PLANES_PER_CHANNEL))
    orthogonal_projection = torch.eye(len(embedding)) - embedding @ embedding.T

    trained_head = weights["head.weight"]
    random_head = backbone.state_dict()["head.weight"]
    parallel_head = torch.einsum("oihw,ji->ojhw", trained_head[:, :_PLANES_PER_CHANNEL], embedding)
    orthogonal_head = torch.einsum("oihw,ij->ojhw", random_head[:, :-_NOISE_PLANE_COUNT], orthogonal_projection)
    weights["head.weight"] = torch.cat([parallel_head + orthogonal_head, trained_head[:, _PLANES_PER_CHANNEL:]], dim=1)
    weights["tail.weight"] = torch.einsum("oihw,jo->jihw", weights["tail.weight"], embedding)
    backbone.load_state_dict(weights)

    denoiser.schedule_models = copy.deepcopy(grayscale_denoiser.schedule_models)
    denoiser.record = copy.deepcopy(grayscale_denoiser.record)
    return denoiser
