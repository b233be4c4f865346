"""Call the solver or the sampler on one array, with the options of `restore_file`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from deepinv.physics import LinearPhysics
from numpy.typing import NDArray

from .. import io, operators
from ..api import ArraySource, TiledSolver, sample, solve_with_options
from ..execution import ArrayResult
from ..planning import SolveOptions
from ..priors import preload_denoiser
from ..runtime import resolve_device
from ._alpha import mark_missing
from ._options import InpaintOptions, RestoreOptions
from ._results import PageMetrics
from ._srgb import SrgbCurve

type Sigma = float | NDArray[Any] | operators.PoissonGaussian | None


@dataclass(frozen=True, kw_only=True)
class ArrayOutput:
    """The reconstruction of one page, volume, tile or MRI slice.

    Attributes:
        x: The image, or the mean of the samples.
        metrics: Its metrics.
        notes: Phrases that describe the noise model, the transfer function and the kernel.
        reconstruction_warnings: The messages of reconstruction warnings that no `Doubt` describes.
        std: The standard deviation of the samples, with the shape of `x`.
        misfit_map: The whitened data residual, if a report is requested.
        residuals: The convergence residual at each step.
        kernel: The kernel that blind deblurring estimated, shape (H, W).
        frame_metrics: The metrics of each frame of a time series, or only `metrics`, which are those of the first.
    """

    x: NDArray[Any]
    metrics: PageMetrics
    notes: tuple[str, ...]
    reconstruction_warnings: tuple[str, ...] = ()
    std: NDArray[Any] | None = None
    misfit_map: NDArray[Any] | None = None
    residuals: NDArray[Any] | None = None
    kernel: NDArray[Any] | None = None
    frame_metrics: tuple[PageMetrics, ...] = ()

    def transform_images(self, transform: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        """Return a copy with `transform` applied to `x` and to `std`."""
        return replace(self, x=transform(self.x), std=None if self.std is None else transform(self.std))

    def add_page_axis(self) -> Self:
        """Return a copy whose images have a leading axis of length 1, like those of a volume."""
        misfit_map = None if self.misfit_map is None else self.misfit_map[None]
        return replace(self.transform_images(lambda image: image[None]), misfit_map=misfit_map)

    def select_frame(self, index: int) -> Self:
        """Return the result of one frame of a time series."""
        return replace(
            self.transform_images(lambda images: images[index]),
            metrics=self.frame_metrics[index],
            misfit_map=None if self.misfit_map is None else self.misfit_map[index],
            residuals=None if self.residuals is None else self.residuals[index :: len(self.frame_metrics)],
        )


def _list_frame_metrics(result: Any, *names: str) -> tuple[PageMetrics, ...]:
    """Convert the metrics `names` of a `Result` or `Samples`, which have one value for each frame."""
    rows = zip(*(np.ravel(getattr(result, name)).tolist() for name in names), strict=True)
    return tuple(PageMetrics(**dict(zip(names, row, strict=True)), doubts=result.doubts) for row in rows)


def _describe_noise_model(noise: object) -> tuple[str, ...]:
    """Return a note for a signal-dependent or spatially varying noise model, and none for any other."""
    if isinstance(noise, operators.PoissonGaussian):
        gain = np.asarray(noise.gain).mean()
        offset = np.asarray(noise.offset).mean()
        return (f"photons with a gain of {gain:.3g} above {offset:.4g}",)
    if isinstance(noise, operators.NoiseMap):
        sigma = np.asarray(noise.sigma)
        return (f"from {sigma.min():.3g} to {sigma.max():.3g} across the image",)
    return ()


def _load_sigma(options: RestoreOptions) -> Sigma:
    """Return the noise that `options` specifies, in the form that `solve` accepts."""
    if options.sigma_map is not None:
        return io.read_noise_map(options.sigma_map)
    if options.photons is not None:
        return operators.PoissonGaussian(*options.photons)
    return options.sigma


class ArraySolver:
    """Holds what all files share: the prior, the specified noise and the device."""

    def __init__(self, options: RestoreOptions) -> None:
        self._options = options
        self._denoiser = preload_denoiser(options.denoiser) if options.denoiser else None
        self._sigma = _load_sigma(options)
        self._device = resolve_device(options.device)

    @property
    def has_specified_noise(self) -> bool:
        """Whether the options specify the noise, which overrides any uncertainty that a file stores."""
        return self._sigma is not None

    def _get_sigma(self, axes: str | None, file_sigma: NDArray[Any] | None) -> Sigma:
        """Return the specified noise, or else `file_sigma`. A 2-D map gets a channel axis if `axes` has one."""
        if self._sigma is None:
            return file_sigma
        if isinstance(self._sigma, np.ndarray) and "S" in (axes or ""):
            return np.atleast_3d(self._sigma)
        return self._sigma

    def _build_solve_options(self, sigma: Sigma, axes: str | None) -> SolveOptions:
        """Translate the options of `restore_file` to those of `solve`."""
        options = self._options
        return SolveOptions(
            method=options.method,
            quality=options.quality,
            sigma=sigma,
            strength=options.strength,
            tol=options.tol,
            max_iter=options.max_iter,
            seed=options.seed,
            device=self._device,
            progress=options.progress,
            precision=options.precision,
            axes=axes,
            temporal=None if options.temporal else False,
            mosaic=None if getattr(options, "pattern", None) == "none" else "auto",
        )

    def convert_result(self, result: ArrayResult) -> ArrayOutput:
        """Keep the parts of `result` that the output files need."""
        metrics = _list_frame_metrics(result, "sigma", "iterations", "converged", "misfit", "bad_pixels")
        return ArrayOutput(
            x=result.x,
            metrics=metrics[0],
            frame_metrics=metrics,
            notes=_describe_noise_model(result.noise),
            misfit_map=result.misfit_map if self._options.report else None,
            residuals=np.asarray(result.residuals).ravel(),
        )

    def _solve_or_sample(
        self, operator: LinearPhysics, y: NDArray[Any], axes: str | None, sigma: Sigma, mosaic: str | None
    ) -> ArrayOutput:
        """Compute the reconstruction, or the mean and standard deviation of posterior samples."""
        options = self._options
        if options.samples:
            samples = sample(
                operator,
                y,
                self._denoiser,
                n=options.samples,
                sigma=sigma,
                axes=axes,
                temporal=None if options.temporal else False,
                mosaic=mosaic,
                seed=options.seed,
                device=self._device,
                precision=options.precision,
                progress=options.progress,
            )
            metrics = _list_frame_metrics(samples, "sigma", "bad_pixels")
            notes = _describe_noise_model(samples.noise)
            return ArrayOutput(x=samples.mean, std=samples.std, metrics=metrics[0], frame_metrics=metrics, notes=notes)
        solve_options = replace(
            self._build_solve_options(sigma, axes),
            mosaic=mosaic,
            preserve_observed_pixels=isinstance(options, InpaintOptions) and not options.denoise,
        )
        return self.convert_result(solve_with_options(operator, y, self._denoiser, solve_options))

    def solve_array(
        self,
        operator: LinearPhysics,
        y: NDArray[Any],
        axes: str | None = None,
        *,
        hidden_mask: NDArray[np.bool_] | None = None,
        file_sigma: NDArray[Any] | None = None,
        in_linear_light: bool = False,
        mosaic: str | None = None,
    ) -> ArrayOutput:
        """Reconstruct one array.

        Args:
            operator: The forward operator.
            y: The measurement, in the file's type and units.
            axes: The axis letters of `y`; None for k-space.
            hidden_mask: The pixels to treat as missing, with the spatial shape of `y`.
            file_sigma: The noise standard deviation that the file stores, with the shape of `y`.
            in_linear_light: Whether to decode sRGB before solving, and encode the result.
            mosaic: As in `solve`.

        Returns:
            The result, in the file's units.
        """
        sigma = self._get_sigma(axes, file_sigma)
        if not in_linear_light:
            return self._solve_or_sample(operator, mark_missing(y, hidden_mask), axes, sigma, mosaic)
        curve = SrgbCurve.from_dtype(y.dtype)
        if sigma is not None:
            assert not isinstance(sigma, operators.PoissonGaussian), "The options exclude photons in linear light."
            slope = curve.compute_slope(y)
            if hidden_mask is not None:
                # The solver reads the noise map at missing pixels too, so hidden colors must not enter it.
                slope[hidden_mask] = np.median(slope[~hidden_mask])
            sigma = sigma * slope
        result = self._solve_or_sample(operator, mark_missing(curve.to_linear(y), hidden_mask), axes, sigma, mosaic)
        x = curve.to_encoded(result.x)
        std = None if result.std is None else result.std / curve.compute_slope(x)
        return replace(result, x=x, std=std, notes=("in linear light", *result.notes))

    def prepare_tiles(
        self,
        operator: LinearPhysics,
        y: ArraySource,
        axes: str,
        file_sigma: NDArray[Any] | None,
        core_shape: tuple[int, ...],
        mosaic: str | None = "auto",
    ) -> TiledSolver:
        """Return the solver of a large plane or volume, whose tiles keep regions of `core_shape`."""
        solve_options = self._build_solve_options(self._get_sigma(axes, file_sigma), axes)
        return TiledSolver(operator, y, self._denoiser, replace(solve_options, mosaic=mosaic), core_shape)
