"""The user's training set: validated, normalized, memory-mapped so that it may exceed memory, and split."""

import hashlib
import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..operators import PHOTO_MEAN, PHOTO_STD
from ..simulation import FloatArray
from ._patches import Scene
from ._registration import detect_displacement, match_exposure
from ._sources import RawScene

# Height and width, in pixels.
_MIN_IMAGE_SIZE = 32
# One scene in this many is held out for validation.
_VALIDATION_STRIDE = 10
# With fewer scenes, a fifth of the rows of each is held out, within these bounds.
_MIN_VALIDATION_ROW_COUNT = 16
_MAX_VALIDATION_ROW_COUNT = 64


class Corpus(NamedTuple):
    """The scenes of a training set.

    Attributes:
        scenes: Read-only float32 scenes in normalized units.
        fingerprint: A hash of their values. Checkpoints store it to identify the data.
    """

    scenes: list[Scene]
    fingerprint: str


def _validate_exposure(name: str, exposure: FloatArray, expected_shape: tuple[int, ...]) -> None:
    """Raise ValueError unless a (C, H, W) exposure is finite, of the expected shape, large enough and not constant."""
    if not np.isfinite(exposure).all():
        raise ValueError(f"{name} contains NaN or infinite values: replace them, or exclude the file.")
    if exposure.shape != expected_shape:
        raise ValueError(f"The exposures of {name} differ in shape (C, H, W): {expected_shape} and {exposure.shape}.")
    if min(exposure.shape[1:]) < _MIN_IMAGE_SIZE:
        raise ValueError(
            f"{name} has spatial shape {exposure.shape[1:]}, but training requires a height and width of at least "
            f"{_MIN_IMAGE_SIZE} pixels: exclude the file."
        )
    if exposure.min() == exposure.max():
        raise ValueError(f"{name} is blank, with the constant value {exposure.min()}: exclude the file.")


def _normalize_exposures(scene: RawScene) -> Iterator[NDArray[np.float32]]:
    """Validate each exposure and yield it as (C, H, W), in units that give the first a photograph's mean and std."""
    digests: set[bytes] = set()
    for index, pixels in enumerate(scene.exposures):
        exposure = np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.float64, order="C")
        if index == 0:
            reference = exposure
        _validate_exposure(scene.name, exposure, reference.shape)
        digest = hashlib.sha256(exposure.data).digest()
        if digest in digests:
            raise ValueError(f"Two exposures of {scene.name} are identical. Noise2Noise requires independent noise.")
        digests.add(digest)
        if index == 0:
            mean = reference.mean()
            scale = PHOTO_STD / reference.std()
        else:
            shift = detect_displacement(reference, exposure)
            if shift is not None:
                raise ValueError(
                    f"Exposure {index + 1} of {scene.name} is displaced from the first by {shift} pixels: align them."
                )
            exposure = match_exposure(reference, exposure)
        yield ((exposure - mean) * scale + PHOTO_MEAN).astype(np.float32)


def build_corpus(raw_scenes: Iterable[RawScene]) -> Corpus:
    """Decode and normalize all scenes once, into a temporary file that is paged in as patches are cropped.

    Args:
        raw_scenes: At least one scene, in any units.

    Returns:
        The memory-mapped scenes and their fingerprint.

    Raises:
        ValueError: If an exposure is not finite, is constant or is smaller than 32 pixels; or if two exposures of a
            scene differ in shape, are identical or are misaligned. The message names the file.
    """
    shapes = []
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as file:
        for raw_scene in raw_scenes:
            exposure_count = 0
            for exposure in _normalize_exposures(raw_scene):
                file.write(exposure.data)
                digest.update(exposure.data)
                exposure_count += 1
            shapes.append((exposure_count, *exposure.shape))
        file.flush()
        values = np.memmap(file, np.float32, "r")
    scenes = []
    offset = 0
    for shape in shapes:
        end = offset + math.prod(shape)
        scenes.append(Scene(exposures=values[offset:end].reshape(shape), mean=PHOTO_MEAN, std=PHOTO_STD))
        offset = end
    return Corpus(scenes=scenes, fingerprint=digest.hexdigest()[:16])


def split_scenes(scenes: list[Scene]) -> tuple[list[Scene], list[Scene]]:
    """Hold out every tenth scene for validation or, if there are fewer than ten, the bottom rows of each.

    Args:
        scenes: All scenes of the corpus.

    Returns:
        The training scenes and the validation scenes. They have no pixel in common.
    """
    if len(scenes) >= _VALIDATION_STRIDE:
        training_scenes = [scene for index, scene in enumerate(scenes) if index % _VALIDATION_STRIDE != 0]
        return training_scenes, scenes[::_VALIDATION_STRIDE]
    training_scenes = []
    validation_scenes = []
    for scene in scenes:
        row_count = max(_MIN_VALIDATION_ROW_COUNT, min(_MAX_VALIDATION_ROW_COUNT, scene.exposures.shape[2] // 5))
        training_scenes.append(scene._replace(exposures=scene.exposures[:, :, :-row_count]))
        validation_scenes.append(scene._replace(exposures=scene.exposures[:, :, -row_count:]))
    return training_scenes, validation_scenes


def match_channel_count(scenes: list[Scene], channel_count: int | None) -> list[Scene]:
    """Adapt scenes to the channel count of a model.

    Args:
        scenes: Scenes with any channel counts.
        channel_count: That of the model. If it is 1, each channel becomes a separate scene.

    Returns:
        Scenes that all have `channel_count` channels.

    Raises:
        ValueError: If `channel_count` is not 1 and a scene has a different count.
    """
    if channel_count == 1:
        return [
            scene._replace(exposures=scene.exposures[:, channel : channel + 1])
            for scene in scenes
            for channel in range(scene.exposures.shape[1])
        ]
    scene_channel_counts = {scene.exposures.shape[1] for scene in scenes}
    if scene_channel_counts - {channel_count}:
        raise ValueError(
            f"The model requires {channel_count} channels, but the images have channel counts "
            f"{sorted(scene_channel_counts)}."
        )
    return scenes
