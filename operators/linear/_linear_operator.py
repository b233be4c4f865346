"""The interface between a measurement operator and the solvers."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..core import ChannelSplit, Space


class LinearOperator(ABC):
    """A linear operator `A` between real tensors, scaled to a spectral norm of about 1.

    The physical operator is `operator_norm * A`, and `A'` is the adjoint of `A`. Images have shape
    (B, *space.shape). Data may have any layout with the same batch size and number of axes; complex values are stored
    as pairs of real ones. The images of a batch are independent. A per-image value has shape (B, 1, ...) with as many
    axes as the images, or (1, 1, ...) if it is the same for all.

    A subclass must set `space`, `operator_norm` and `observed`, and implement `forward`, `adjoint`, `flat_field`,
    `mean_eigenvalue` and `dc_energy_loss`. All other members have defaults that are valid for any operator.

    `forward`, `adjoint`, `normal` and `apply_regularized_inverse` must not modify their arguments. Unless `is_generic`
    or `runs_on_host` is set, they may be captured in a CUDA graph: they must then not synchronize with the host or
    draw random numbers, and the instance must be picklable. In grad mode, every tensor that is derived from a
    learnable parameter must keep its autograd graph.

    Attributes:
        space: The space of the images.
        operator_norm: Per-image factor that was divided out of the physical operator: its spectral norm, or an
            estimate or upper bound of it. Its dtype and device are those of the computation.
        observed: Boolean mask of the data entries that were measured. It broadcasts against the data and has the same
            number of axes. `forward` is zero at all other entries.
        is_identity: Whether `A` is the identity, so that the problem is denoising.
        is_well_conditioned: Whether no singular value is small without being zero, so that inverting noiseless data
            does not amplify rounding errors.
        has_closed_form: Whether `apply_regularized_inverse` is implemented and exact.
        has_image_domain_output: Whether each data entry shows the image at about its own position, as under a mask or
            a blur but not in k-space.
        psf: Convolution kernel (B or 1, C or 1, *extent) of `A`, with the scaling of `A`. None if it is unknown, or if
            `A` is not a convolution or downsamples.
        output_window: One slice per spatial axis that selects the region of the image that corresponds to the data.
            It is set only if `space` differs from the domain of the user's operator.
        channel_weights: The mask or kernel (B or 1, C or 1, ...) of the physical operator, if `A` acts on each
            channel independently, and otherwise None. If it is set, `split_channels` must be implemented.
        is_generic: Whether `forward` and `adjoint` call the user's code instead of a fast path.
        has_fast_normal_operator: Whether `normal` is much cheaper than `forward` followed by `adjoint`.
        runs_on_host: Whether `forward` and `adjoint` run on the CPU regardless of the device, so that iterations must
            use `normal` only.
        has_complex_dtype: Whether the user's operator takes images of a complex dtype instead of two real channels.
    """

    space: Space
    operator_norm: Tensor
    observed: Tensor
    is_identity = False
    is_well_conditioned = False
    has_closed_form = False
    has_image_domain_output = False
    psf: Tensor | None = None
    output_window: tuple[slice, ...] | None = None
    channel_weights: Tensor | None = None
    is_generic = False
    has_fast_normal_operator = False
    runs_on_host = False
    has_complex_dtype = False

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Apply the operator.

        Args:
            x: Images (B, *space.shape).

        Returns:
            `A x`, in the data layout.
        """

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor:
        """Apply the adjoint, which satisfies `<A x, y> = <x, A' y>` for the real inner product.

        Args:
            y: Tensor in the data layout.

        Returns:
            `A' y`, shape (B, *space.shape).
        """

    def normal(self, x: Tensor) -> Tensor:
        """Apply the normal operator. A subclass with a faster formula also sets `has_fast_normal_operator`.

        Args:
            x: Images (B, *space.shape).

        Returns:
            `A'A x`, with the shape of `x`.
        """
        return self.adjoint(self.forward(x))

    def apply_regularized_inverse(self, y: Tensor, gamma: Tensor) -> Tensor:
        """Solve the Tikhonov-regularized least-squares problem in closed form.

        Args:
            y: Tensor in the data layout.
            gamma: Positive per-image weight of the data term.

        Returns:
            `(A'A + I / gamma)^-1 A' y`, shape (B, *space.shape).

        Raises:
            NotImplementedError: By default. A subclass that sets `has_closed_form` must override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} has no closed-form regularized inverse.")

    def split_channels(self, split: ChannelSplit) -> "LinearOperator":
        """Build the operator for solving each channel as an independent image.

        Args:
            split: The mapping of channels to the batch axis.

        Returns:
            The single-channel operator for `split.fold(x)`, with an `operator_norm` for each channel.

        Raises:
            NotImplementedError: By default. A subclass that sets `channel_weights` must override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} does not act on each channel independently.")

    def arrange_values(self, values: Tensor) -> Tensor:
        """Rearrange per-measurement values, such as a noise map, from the user's data layout to this operator's.

        Args:
            values: Real tensor that broadcasts against the measurement in its deepinv layout.

        Returns:
            Tensor that broadcasts against the output of `forward`; by default, `values`.
        """
        return values

    def restrict_to_support(self, x: Tensor) -> Tensor:
        """Remove the components of a result that the forward model assumes to be zero.

        Args:
            x: Images (B, *space.shape) in the user's units.

        Returns:
            The projection of `x` onto the support, such as the field of view of a scanner; by default, `x`.
        """
        return x

    @property
    @abstractmethod
    def flat_field(self) -> Tensor:
        """Response of the physical operator to an image of ones, `operator_norm * A 1`.

        It broadcasts against the data. For real images it must have the precision of the measurement, which may be
        float64, because normalization subtracts a multiple of it from the measurement.
        """

    @property
    @abstractmethod
    def mean_eigenvalue(self) -> Tensor:
        """Per-image mean eigenvalue of `A'A`, or an estimate. For a binary mask, the fraction of observed pixels."""

    @property
    @abstractmethod
    def dc_energy_loss(self) -> Tensor:
        """Per-image fraction in [0, 1] of a constant image's energy that is lost, `1 - |A 1|^2 / |1|^2`.

        For a binary mask, it is the fraction of missing pixels. Schedules use it as the measure of how much
        low-frequency content the prior must supply. An operator for which a constant image is not representative, as
        in MRI, returns an equivalent fraction.
        """

    @property
    def constant_response(self) -> Tensor:
        """`A 1` in the dtype of the computation. It broadcasts against the data."""
        return (self.flat_field / self.operator_norm).to(self.operator_norm.dtype)

    @property
    def is_learnable(self) -> bool:
        """Whether `A` was built in grad mode from parameters that require a gradient."""
        return self.operator_norm.requires_grad
