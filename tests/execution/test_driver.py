"""The iteration stays on the device, stops at `max_iter`, and rejects non-finite iterates."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from pnp_wne import ReconstructionWarning, load_denoiser, sample, solve
from pnp_wne.samplers import run
from tests.helpers import OPERATOR_NAMES, build_test_plan, compute_psnr, requires_cuda, simulate_problem

METHOD_NAMES = ["hqs", "admm", "ks"]
SYNCHRONIZING_OPERATIONS = ("_local_scalar_dense", "nonzero", "aten.equal")


class HostReadCounter(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    read_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(name in str(function) for name in SYNCHRONIZING_OPERATIONS):
            self.read_count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_step_reads_no_value_on_the_host(name, method):
    plan = build_test_plan(name, method, max_iter=30)
    state = plan.method.begin(plan.task)
    with HostReadCounter() as counter:
        plan.method.step(plan.task, state, 1)
    assert counter.read_count == 0


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_loop_reads_at_most_one_value_per_step(method):
    plan = build_test_plan("inpainting", method, "noise2noise", max_iter=30)
    with HostReadCounter() as counter:
        run_result = run(plan.method, plan.task)
    assert 0 < counter.read_count <= int(run_result.iterations) + 2


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("name", ["inpainting", "periodic blur", "open blur", "coils", "stacked"])
def test_step_runs_on_fake_tensors(name, method):
    plan = build_test_plan(name, method, max_iter=30)
    with FakeTensorMode(allow_non_fake_inputs=True):
        state = plan.method.step(plan.task, plan.method.begin(plan.task), 1)
    assert type(state.x) is not torch.Tensor
    assert state.x.shape == plan.task.start.shape


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_reaching_max_iter_warns_and_reports_no_convergence(method):
    operator, y, _ = simulate_problem("inpainting", 24)
    with pytest.warns(ReconstructionWarning, match="max_iter"):
        result = solve(operator, y, method=method, max_iter=3)
    assert int(result.iterations) == 3
    assert not result.converged


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_non_finite_iterate_raises_at_the_first_step(method):
    operator, y, _ = simulate_problem("inpainting", 24)
    with pytest.raises(FloatingPointError, match="by step 1"):
        solve(operator, y, lambda x, sigma: x * torch.nan, method=method, device="cpu")


@requires_cuda
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_gpu_result_matches_the_cpu_and_is_returned_on_the_device_of_y(name):
    operator, y, _ = simulate_problem(name)
    gpu_result = solve(operator, y)
    cpu_result = solve(operator, y, device="cpu")
    assert gpu_result.x.device.type == "cpu"
    assert compute_psnr(gpu_result.x, cpu_result.x) > 50


@requires_cuda
def test_gpu_samples_are_reproducible_and_the_denoiser_argument_stays_on_the_cpu():
    operator, y, _ = simulate_problem("inpainting")
    denoiser = load_denoiser("grey")
    first_samples = sample(operator, y.cuda(), denoiser, n=2).samples
    second_samples = sample(operator, y.cuda(), denoiser, n=2).samples
    assert first_samples.is_cuda
    assert compute_psnr(first_samples, second_samples) > 50
    assert not next(denoiser.parameters()).is_cuda
