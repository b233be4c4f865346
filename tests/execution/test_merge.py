"""The rule that combines the metrics of several regions."""

import pytest

from pnp_wne import Doubt
from pnp_wne.execution import Metrics, merge_metrics

CONVERGED = Metrics(sigma=1.0, iterations=5, converged=True, misfit=14.0, bad_pixels=3, doubts=(Doubt.NOISE_UNCLEAR,))
UNCONVERGED = Metrics(
    sigma=7.0,
    iterations=9,
    converged=False,
    misfit=2.0,
    bad_pixels=4,
    doubts=(Doubt.FLIPPED_KERNEL, Doubt.NOISE_UNCLEAR, Doubt.MAX_ITER),
)


@pytest.mark.parametrize("metrics", [[CONVERGED, UNCONVERGED], [UNCONVERGED, CONVERGED]])
def test_each_field_is_merged_by_its_rule_in_any_order(metrics):
    assert merge_metrics(metrics) == Metrics(
        sigma=pytest.approx(5),
        iterations=9,
        converged=False,
        misfit=pytest.approx(10),
        bad_pixels=7,
        doubts=(Doubt.FLIPPED_KERNEL, Doubt.NOISE_UNCLEAR, Doubt.MAX_ITER),
    )


def test_merging_one_region_is_the_identity():
    assert merge_metrics([CONVERGED]) == CONVERGED


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_rms_neither_underflows_nor_overflows(scale):
    merged = merge_metrics([CONVERGED._replace(sigma=scale, misfit=scale)] * 3)
    assert merged.sigma / scale == pytest.approx(1)
    assert merged.misfit / scale == pytest.approx(1)
    assert merged.converged


def test_regions_are_weighted_by_their_size():
    merged = merge_metrics([CONVERGED, UNCONVERGED, CONVERGED._replace(sigma=1e9)], [5, 1, 0])
    assert merged.sigma == pytest.approx(3)
