"""Split one stack into subproblems, solve each into a store, and assemble the output from the store."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api import ArraySource, TiledSolver
from ..execution import ImageStatistics, Metrics, TileGrid, Window, compute_tiles, merge_metrics
from ..io import GridRefinement, Page, RegionReader, Stack
from ..operators import require_size
from ._alpha import convert_alpha, find_hidden_pixels, mark_missing
from ._array_solver import ArrayOutput
from ._file_output import describe_noise_level
from ._frame_groups import plan_group_windows
from ._image_tasks import ImageTask
from ._options import DeblurOptions, DemosaicOptions
from ._page_group import PageGroup
from ._partial_results import PartialRecord, PartialResultStore
from ._pixel_quality import read_bad_pixels, read_sigma
from ._quantization import compute_quantization_statistics, exceeds_quantization_tolerance
from ._results import PageMetrics

type GroupStatistics = list[ImageStatistics | None]
"""What all tiles of one page group share; see `TiledSolver.estimate_statistics`."""

_ALL = slice(None)


def _format_shape(lengths: Sequence[float], format_spec: str = "") -> str:
    """Return text such as "6 x 24 x 32"."""
    return " x ".join(format(length, format_spec) for length in lengths)


class StackJob:
    """The restoration of one stack.

    The pages are divided into groups, each of which is one page or one volume. A large volume, or a large page
    of a chunked file, is divided into tiles, and is never in memory as a whole. A subproblem is one tile of one group,
    and subproblems can be solved in any order and by any process.

    Attributes:
        stack: The input.
        first_page: A page with the shape, type and metadata of all. Its values are arbitrary.
    """

    def __init__(self, stack_index: int, stack: Stack, task: ImageTask) -> None:
        self.stack = stack
        self._stack_index = stack_index
        self._task = task
        self._read_page = functools.lru_cache(maxsize=1)(stack.read_page)
        self.first_page = self._read_page(0) if stack.region_reader is None else stack.read_prototype()
        self._refinement = GridRefinement(task.scale_factor)
        self._is_flux_divided = stack.is_flux and task.scale_factor > 1
        self._depth_axis = task.select_depth_axis(stack)
        self._groups = stack.group_pages_along(self._depth_axis)
        # The inverse permutation: the position of each page in the flattened groups.
        self._page_positions = np.argsort(self._groups, axis=None)
        height, width, channel_count = np.atleast_3d(self.first_page.pixels).shape
        self._tiles = self._compute_tiles((self._groups.shape[1], height, width), channel_count)
        self._frame_windows = {}
        if task.options.temporal and task.supports_time_series and not self.is_tiled:
            frame_size = math.prod(self._tiles.size) * channel_count * task.scale_factor**2
            self._frame_windows = plan_group_windows(stack, self._groups, frame_size)
        # Consecutive tiles share their group's operator.
        self._get_tiled_solver = functools.lru_cache(maxsize=1)(self._build_tiled_solver)

    @property
    def is_tiled(self) -> bool:
        """Whether a group has several tiles."""
        return len(self._tiles) > 1

    def _compute_tiles(self, group_shape: tuple[int, int, int], channel_count: int) -> TileGrid:
        """Divide a group of (pages, H, W) into tiles."""
        options = self._task.options
        reader = self.stack.region_reader
        needs_whole_page = isinstance(options, DemosaicOptions) or (
            isinstance(options, DeblurOptions) and (options.is_blind or options.light == "linear")
        )
        if self._depth_axis and not options.samples:
            return compute_tiles(group_shape, channel_count)
        if reader is not None and reader.is_chunked and not (options.samples or needs_whole_page):
            page_tiles = compute_tiles(group_shape[1:], channel_count * self._task.scale_factor**2)
            return TileGrid(size=group_shape, core_shape=(1, *page_tiles.core_shape))
        require_size(*group_shape)
        return TileGrid(size=group_shape, core_shape=group_shape)

    def iterate_subproblems(self) -> Iterator[tuple[int, int]]:
        """Yield the group index and tile index of each subproblem. A window of frames has those of its last one."""
        for group_index in self._frame_windows or range(len(self._groups)):
            for tile_index in range(len(self._tiles)):
                yield group_index, tile_index

    def get_key(self, group_index: int, tile_index: int) -> str:
        """Return the key of a subproblem in the store of its file."""
        return f"{self._stack_index}-{group_index}-{tile_index}"

    def _load_group(self, group_index: int, window: Window = (_ALL, _ALL, _ALL)) -> PageGroup:
        """Read a region of (pages, H, W) of one group."""
        depths, rows, columns = window
        page_indices = self._groups[group_index, depths]
        hidden_masks = []
        if self.stack.region_reader is not None:
            pixels = self.stack.read_region(page_indices, rows, columns)
        else:
            first_pixels = self.first_page.pixels[rows, columns]
            pixels = np.empty((len(page_indices), *first_pixels.shape), first_pixels.dtype)
            is_transparent = np.zeros(pixels.shape[:3], bool)
            for depth, page_index in enumerate(page_indices):
                page = self._read_page(int(page_index))
                pixels[depth] = page.pixels[rows, columns]
                if page.alpha is not None:
                    is_transparent[depth] = find_hidden_pixels(page.alpha)[rows, columns]
            if self.first_page.alpha is not None:
                hidden_masks.append(is_transparent)
        if (bad_pixels := read_bad_pixels(self.stack, page_indices)) is not None:
            hidden_masks.append(bad_pixels[:, rows, columns])
        noise_map = None
        if uncertainty := self._read_uncertainty(page_indices):
            noise_map, is_invalid = (values[:, rows, columns] for values in uncertainty)
            hidden_masks.append(is_invalid)
        hidden_pixels = None
        if hidden_masks:
            hidden_pixels = np.logical_or.reduce(hidden_masks)
            observed_mask = self._task.get_observed_mask(self.stack, page_indices)
            # The solver rejects a mask of another shape, with a message that explains it.
            if observed_mask is not None and observed_mask.shape[1:] == self._tiles.size[1:]:
                hidden_pixels &= observed_mask[:, rows, columns]
            if not hidden_pixels.any():
                hidden_pixels = None
        return PageGroup(
            stack=self.stack,
            page_indices=page_indices,
            pixels=pixels,
            hidden_pixels=hidden_pixels,
            noise_map=noise_map,
            region=(rows, columns),
        )

    def _read_uncertainty(self, page_indices: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[np.bool_]] | None:
        """Call `read_sigma`, unless the options specify the noise."""
        return None if self._task.solver.has_specified_noise else read_sigma(self.stack, page_indices)

    def _build_tiled_solver(self, group_index: int) -> TiledSolver:
        """Return the solver of a group that has several tiles. It reads the file region by region."""
        task = self._task
        task.require_tiling_support()
        page_indices = self._groups[group_index]
        uncertainty = self._read_uncertainty(page_indices)
        first_pixels = self.first_page.pixels
        placeholder = PageGroup(
            stack=self.stack,
            page_indices=page_indices,
            pixels=np.broadcast_to(first_pixels, (len(page_indices), *first_pixels.shape)),
            hidden_pixels=None,
            noise_map=None if uncertainty is None else uncertainty[0],
        )
        rank = 3 if placeholder.is_volume else 2

        def read_window(window: Window) -> NDArray[Any]:
            group = self._load_group(group_index, (_ALL, *window[:rank])[-3:])
            pixels = mark_missing(group.pixels, group.hidden_pixels)
            return np.asarray((pixels if placeholder.is_volume else pixels[0])[(_ALL,) * rank + window[rank:]])

        y = ArraySource(
            shape=placeholder.y.shape,
            dtype=first_pixels.dtype,
            read_windows=lambda windows: list(map(read_window, windows)),
        )
        operator = task.build_operator(placeholder)
        return task.solver.prepare_tiles(
            operator,
            y,
            placeholder.axes,
            placeholder.sigma,
            self._tiles.core_shape[-rank:],
            task.get_mosaic(self.stack),
        )

    @contextmanager
    def _name_page_in_errors(self, *group_indices: int) -> Iterator[None]:
        """Add the numbers of the first pages of one group, or of a range, to the errors that their data causes."""
        try:
            yield
        except (ValueError, FloatingPointError) as error:
            if len(self._groups) == 1 or "page " in str(error):
                raise
            numbers = " to ".join(str(self._groups[index, 0] + 1) for index in group_indices)
            raise type(error)(f"page {numbers}: {error}") from error

    def estimate_statistics(self, group_index: int) -> GroupStatistics:
        """Analyze a group that has several tiles."""
        with self._name_page_in_errors(group_index):
            return self._get_tiled_solver(group_index).estimate_statistics()

    def solve_subproblem(
        self,
        group_index: int,
        tile_index: int,
        store: PartialResultStore,
        *,
        with_report: bool,
        statistics: GroupStatistics | None = None,
    ) -> None:
        """Solve one tile of one group, and write it to `store`, optionally with its report.

        A group with several tiles requires `statistics`, the result of `estimate_statistics`.
        """
        if group_index in self._frame_windows:
            self._solve_frame_window(group_index, store, with_report=with_report)
            return
        with self._name_page_in_errors(group_index):
            group = self._load_group(group_index, self._tiles[tile_index].output_window)
            if statistics is None:
                result = self._task.solve_group(group)
            else:
                tile_result = self._get_tiled_solver(group_index).solve_tile(tile_index, statistics)
                result = self._task.solver.convert_result(tile_result)
        self._store_result(result, group, self.get_key(group_index, tile_index), store, with_report=with_report)

    def _solve_frame_window(self, last_index: int, store: PartialResultStore, *, with_report: bool) -> None:
        """Solve a window of frames. The result of the group `last_index` is written last, and marks it as done."""
        group_indices, kept_frames = self._frame_windows[last_index]
        frames = tuple(map(self._load_group, group_indices))
        with self._name_page_in_errors(group_indices[0], group_indices[-1]):
            series = self._task.solve_group(replace(frames[len(frames) // 2], frames=frames))
        for index in kept_frames:
            key = self.get_key(group_indices[index], 0)
            has_report = with_report and index == kept_frames[-1]
            self._store_result(series.select_frame(index), frames[index], key, store, with_report=has_report)

    def _store_result(
        self, result: ArrayOutput, group: PageGroup, key: str, store: PartialResultStore, *, with_report: bool
    ) -> None:
        """Post-process the result for `group`, and write it to `store`."""
        if self._groups.shape[1] == 1:
            result = result.add_page_axis()
        window = (_ALL, _ALL, _ALL)
        self._task.postprocess_tile(result, group, window)
        arrays = {}
        if with_report:
            # Matplotlib takes half a second to import.
            from ._report import draw_report

            arrays["report"] = np.frombuffer(draw_report(group.pixels[window], result), np.uint8)[None]
        if self._is_flux_divided:
            result = result.transform_images(lambda image: image * self._refinement.map_quantity(1, -2))
        arrays["x"] = result.x
        if result.std is not None:
            arrays["std"] = result.std
        if result.kernel is not None:
            arrays["kernel"] = result.kernel[None]
        bad_pixel_count = result.metrics.bad_pixels
        if self.first_page.alpha is not None:
            # The solver counts transparent values as missing, but they are not defects of the input.
            bad_pixel_count = max(0, bad_pixel_count - group.count_hidden_values(window))
        notes = result.notes if group.noise_map is None else (*result.notes, "from the file's uncertainty")
        record = PartialRecord(
            metrics=replace(result.metrics, bad_pixels=bad_pixel_count),
            notes=notes,
            reconstruction_warnings=result.reconstruction_warnings,
            quantization=compute_quantization_statistics(result.x, self.first_page.storage_dtype),
        )
        store.write_result(key, arrays, record)

    def _locate_page(self, page_index: int) -> tuple[int, int]:
        """Return the index of the group that contains a page, and the page's depth in it."""
        pages_per_group: int = self._groups.shape[1]
        return divmod(int(self._page_positions[page_index]), pages_per_group)

    def read_records(self, store: PartialResultStore) -> list[list[PartialRecord]]:
        """Return the record of each tile of each group."""
        return [
            [store.read_record(self.get_key(group_index, tile_index)) for tile_index in range(len(self._tiles))]
            for group_index in range(len(self._groups))
        ]

    def _regroup_by_channel(self, records: list[list[PartialRecord]]) -> list[list[PartialRecord]]:
        """Return the `records` of each channel."""
        channels = defaultdict(list)
        for page_indices, group_records in zip(self._groups, records, strict=True):
            channels[self.stack.get_coordinate(page_indices[0], "C")].extend(group_records)
        return list(channels.values())

    def _merge_tile_metrics(self, records: Sequence[PartialRecord]) -> PageMetrics:
        """Combine the metrics of the tiles of one group."""
        if len(records) == 1:
            return records[0].metrics
        # Only posterior samples lack some metrics, and they are never tiled.
        metrics = [Metrics(**vars(record.metrics)) for record in records]
        # A blank tile takes no step.
        weights = [
            math.prod(span.stop - span.start for span in tile.output_window) if entry.iterations else 0
            for tile, entry in zip(self._tiles, metrics, strict=True)
        ]
        return PageMetrics(**merge_metrics(metrics, weights)._asdict())

    def compute_page_metrics(self, records: list[list[PartialRecord]]) -> list[PageMetrics]:
        """Return the metrics of each page. The bad pixels of a volume are counted once, on its first page."""
        group_metrics = list(map(self._merge_tile_metrics, records))
        page_metrics = []
        for page_index in range(len(self.stack)):
            group_index, depth = self._locate_page(page_index)
            metrics = group_metrics[group_index]
            page_metrics.append(metrics if depth == 0 else replace(metrics, bad_pixels=0))
        return page_metrics

    def is_input_dtype_lossy(self, records: list[list[PartialRecord]]) -> bool:
        """Return whether rounding and clipping to the input's type would lose part of any channel."""
        dtype = self.first_page.storage_dtype
        # The overshoots of a photograph are meant to be clipped.
        is_photograph = dtype == np.uint8 and self.first_page.pixels.shape[2:] == (3,)
        if dtype.kind not in "iu" or is_photograph:
            return False
        return any(
            exceeds_quantization_tolerance([record.quantization for record in channel_records])
            for channel_records in self._regroup_by_channel(records)
        )

    def build_notes(self, records: list[list[PartialRecord]]) -> list[str]:
        """Describe how the stack was interpreted, and the noise of each channel."""
        stack = self.stack
        page_shape = self.first_page.pixels.shape
        notes = []
        if stack.has_named_axes or self._depth_axis:
            notes.append(f"{stack.axes}{'YXS'[: len(page_shape)]} {_format_shape(stack.shape + page_shape)}")
        elif len(stack) > 1:
            notes.append(f"{len(stack)} separate pages")
        if spacing := self._task.get_spacing(stack):
            notes.append(f"{_format_shape(spacing, '.4g')} um")
        if self._depth_axis:
            tiling = f" in {len(self._tiles)} tiles" if len(self._tiles) > 1 else ""
            notes.append(f"{self._depth_axis} solved together{tiling}")
        elif self.is_tiled:
            notes.append(f"{len(self._tiles)} tiles")
        if stack.get_length("T") > 1:
            notes.append("T solved together" if self._frame_windows else "frames solved separately")
        if self._is_flux_divided:
            notes.append(f"values divided by {self._task.scale_factor**2} to conserve the flux")
        channels = self._regroup_by_channel(records)
        for channel_index, channel_records in enumerate(channels):
            channel_notes = describe_noise_level([record.metrics for record in channel_records])
            channel_notes.extend(channel_records[len(channel_records) // 2].notes)
            if len(channels) > 1:
                notes.append(f"channel {channel_index + 1}: {', '.join(channel_notes)}")
            else:
                notes.extend(channel_notes)
        return notes

    def _assemble_window(
        self, store: PartialResultStore, array_name: str, group_index: int, window: Window
    ) -> NDArray[Any]:
        """Join a region of (pages, H, W) of one group's array `array_name`, from the tiles that intersect it."""
        factor = self._task.scale_factor
        tiles = self._tiles
        output_tiles = TileGrid(
            size=(tiles.size[0], *(factor * length for length in tiles.size[1:])),
            core_shape=(tiles.core_shape[0], *(factor * length for length in tiles.core_shape[1:])),
        )
        window = tuple(slice(*span.indices(length)[:2]) for span, length in zip(window, output_tiles.size, strict=True))
        shape = tuple(span.stop - span.start for span in window)
        assembled = None
        for tile_index in output_tiles.find_tiles(window):
            source, destination = output_tiles[tile_index].intersect_window(window)
            values = store.read_region(self.get_key(group_index, tile_index), array_name, source)
            if values.shape[:3] == shape:
                return values
            if assembled is None:
                assembled = np.empty((*shape, *values.shape[3:]), values.dtype)
            assembled[destination] = values
        assert assembled is not None
        return assembled

    def _assemble_region(
        self, store: PartialResultStore, array_name: str, page_indices: NDArray[np.intp], rows: slice, columns: slice
    ) -> NDArray[Any]:
        """Implement `RegionReader.read_region` for the array `array_name`. Adjacent depths are read together."""
        group_indices, depths = np.divmod(self._page_positions[page_indices], self._groups.shape[1])
        run_starts = np.flatnonzero((np.diff(group_indices) != 0) | (np.diff(depths) != 1)) + 1
        regions = []
        for run in np.split(np.arange(len(page_indices)), run_starts):
            window = (slice(depths[run[0]], depths[run[-1]] + 1), rows, columns)
            regions.append(self._assemble_window(store, array_name, int(group_indices[run[0]]), window))
        return regions[0] if len(regions) == 1 else np.concatenate(regions)

    def _assemble_plane(self, store: PartialResultStore, array_name: str, page_index: int) -> NDArray[Any]:
        """Join one whole page of the array `array_name`."""
        return np.asarray(self._assemble_region(store, array_name, np.array([page_index]), _ALL, _ALL)[0])

    def _build_output_alpha(self, page_index: int, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """Return the alpha channel of an output page that is stored as `dtype`."""
        alpha = None if self.first_page.alpha is None else self._read_page(page_index).alpha
        if alpha is None:
            return None
        alpha = self._task.transform_alpha(alpha, self.stack, page_index)
        return convert_alpha(alpha, dtype)

    def _build_stack(self, read_page: Callable[[int], Page]) -> Stack:
        """Return a stack with the input's axes and header, on the output's grid."""
        stack = replace(self.stack, read_page=read_page, spacing=self._task.get_spacing(self.stack))
        return stack.refine_grid(self._refinement)

    def build_image_stack(self, store: PartialResultStore, dtype: np.dtype[Any], *, preserve_nodata: bool) -> Stack:
        """Return the restored image. Each page is assembled from `store` when it is read.

        Args:
            store: The results of all subproblems.
            dtype: The type in which the pages are to be stored.
            preserve_nodata: Whether the pixels that the input declares as undefined stay so. Otherwise they are filled.
        """

        def read_page(page_index: int) -> Page:
            page = Page(
                pixels=self._assemble_plane(store, "x", page_index),
                alpha=self._build_output_alpha(page_index, dtype),
                metadata=self.first_page.metadata,
                dtype=dtype,
            )
            if not preserve_nodata or page.metadata.nodata is None:
                return page.clear_nodata()
            is_undefined = np.isnan(self._read_page(page_index).pixels)
            is_undefined = self._task.transform_undefined_mask(is_undefined, self.stack, page_index)
            return replace(page, pixels=np.where(is_undefined, np.nan, page.pixels))

        if self.first_page.alpha is not None or self.first_page.metadata.nodata is not None:
            return self._build_stack(read_page)
        read_region = functools.partial(self._assemble_region, store, "x")
        first_pixel = read_region(np.array([0]), slice(1), slice(1))[0]
        page_size = [self._task.scale_factor * length for length in self._tiles.size[1:]]
        pixels = np.broadcast_to(first_pixel, (*page_size, *first_pixel.shape[2:]))
        prototype = Page(pixels=pixels, metadata=self.first_page.metadata, dtype=dtype)
        return self._build_stack(RegionReader(prototype=prototype, read_region=read_region))

    def build_std_stack(self, store: PartialResultStore) -> Stack:
        """Return the standard deviation of the samples, like `build_image_stack` but in float32 and without alpha."""

        def read_page(page_index: int) -> Page:
            pixels = self._assemble_plane(store, "std", page_index)
            return Page(pixels=pixels, metadata=self.first_page.metadata, dtype=np.dtype(np.float32)).clear_nodata()

        return self._build_stack(read_page)

    def build_kernel_stacks(self, store: PartialResultStore) -> list[Stack]:
        """Return the estimated kernel of each page as its own stack, because their sizes differ."""
        kernels = [store.read_plane(self.get_key(index, 0), "kernel", 0) for index in range(len(self._groups))]
        return [Stack.from_pages([Page(kernel.astype(np.float32))]) for kernel in kernels]
