"""A CUDA graph replay equals eager execution, and every captured function meets the conditions of a capture."""

import contextlib
import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from pnp_wne import solve, training
from pnp_wne.execution._driver import run_annealing
from pnp_wne.modalities import convert_physics, select_modality
from pnp_wne.operators import NoiseEstimate, WhiteNoise, build_measurement
from pnp_wne.planning import SolveOptions, analyze_measurement, build_plan
from pnp_wne.planning._analysis import _normalize_and_check
from pnp_wne.priors import Prior, load_default_schedule_models
from pnp_wne.runtime import CudaGraphFunction, FlattenedObject, _graphs
from pnp_wne.samplers import HQS, run, run_steps
from tests.helpers import CPU, OPERATOR_NAMES, add_noise, build_test_plan, load_photo, requires_cuda, simulate_problem

FAST_PATH_NAMES = [name for name in OPERATOR_NAMES if name not in ("composed", "stacked", "plain coils")]
META = torch.device("meta")


def build_method_and_task(name, sigma=0.02):
    """Return the arguments of `samplers.run` for one of the test operators."""
    plan = build_test_plan(name, sigma=sigma)
    return plan.method, plan.task


def build_small_denoiser(channel_count):
    """Return an untrained denoiser with the default schedule models."""
    denoiser = training.build_untrained_denoiser("unet", channel_count, widths=(4, 4), blocks=(0, 0))
    denoiser.schedule_models = load_default_schedule_models("given")
    return denoiser


def copy_to_meta_device(value):
    """Copy a picklable object to the meta device, where a host read or a host tensor raises, as in a capture."""
    flattened = FlattenedObject.from_object(value)
    modules = [copy.deepcopy(module).to(META) for module in flattened.shared]
    for module in modules:
        module.schedule_models = {key: model.to(META) for key, model in module.schedule_models.items()}
    return flattened._replace(shared=modules).rebuild_object([tensor.to(META) for tensor in flattened.tensors])


@pytest.mark.parametrize("name", ["inpainting", "open blur", "coils"])
def test_task_rebuilt_with_the_tensors_of_another_task_gives_its_result(name):
    first = FlattenedObject.from_object(build_method_and_task(name, sigma=0.05))
    second = FlattenedObject.from_object(build_method_and_task(name, sigma=0.1))
    assert first.compute_signature() == second.compute_signature()
    expected = run(*build_method_and_task(name, sigma=0.1)).x
    assert torch.equal(run(*first.rebuild_object(second.tensors)).x, expected)


def test_signature_distinguishes_aliasing_constants_modules_dtypes_and_shapes():
    x = torch.zeros(2)
    double_x = x.double()
    short_x = x[:1]
    layer = torch.nn.ReLU()
    argument_tuples = [
        (x, x, 1, layer),
        (x, x + 1, 1, layer),
        (x, x, 2, layer),
        (x, x, 1, torch.nn.ReLU()),
        (double_x, double_x, 1, layer),
        (short_x, short_x, 1, layer),
    ]
    signatures = {FlattenedObject.from_object(arguments).compute_signature() for arguments in argument_tuples}
    assert len(signatures) == len(argument_tuples)


@pytest.mark.parametrize("name", FAST_PATH_NAMES)
def test_normalization_and_annealing_run_on_the_meta_device(name):
    physics, y, x = simulate_problem(name, 24)
    operator, y = convert_physics(physics, y, torch.empty(0))
    modality = select_modality(operator)
    measurement = build_measurement(y, operator.observed, modality.detect_outliers(y), is_integer_dtype=False)
    meta_problem, _ = _normalize_and_check(*copy_to_meta_device((modality, measurement)))
    assert meta_problem.initial_image.is_meta

    problem, input_doubts = _normalize_and_check(modality, measurement)
    noise = NoiseEstimate(WhiteNoise(torch.ones(1, 1, 1, 1)))
    analysis = analyze_measurement(modality, problem, noise, input_doubts=input_doubts)
    prior = Prior(build_small_denoiser(x.shape[1]), META)
    modality, analysis, fidelity, prior = copy_to_meta_device(
        (modality, analysis, modality.build_fidelity(analysis), prior)
    )
    plan = build_plan(modality, analysis, prior, SolveOptions(method=HQS(steps=2)), fidelity=fidelity)
    state, solution = run_annealing(plan)
    assert solution.diagnostics.doubt_flags.is_meta
    assert FlattenedObject.from_object((state, solution)).tensors


def test_run_resumes_from_a_state_before_or_after_convergence():
    method, task = build_method_and_task("inpainting")
    expected = run(method, task)
    for step_count in (3, int(expected.iterations) + 3):
        resumed = run(method, task, initial_state=run_steps(method, task, step_count))
        assert torch.equal(resumed.x, expected.x)
        assert torch.equal(resumed.residuals, expected.residuals)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_training_losses_run_on_the_meta_device(channel_count):
    denoiser = build_small_denoiser(channel_count)
    rng = np.random.default_rng(0)
    scene = training.Scene.from_exposures(load_photo(64, is_rgb=True)[:, :channel_count].numpy())
    patches = training.draw_patches([scene], 5, 64, rng, CPU)
    for build_loss_term in (training.supervised_loss, training.in_loop_loss):
        term = copy_to_meta_device(build_loss_term(denoiser, patches, rng))
        arguments = [replace(value, device=META) if isinstance(value, Prior) else value for value in term.args]
        assert term.func(*arguments, **term.keywords).is_meta


@requires_cuda
@pytest.mark.parametrize("name", FAST_PATH_NAMES)
def test_replayed_solve_equals_an_eager_solve(name):
    operator, y, _ = simulate_problem(name)
    measurements = [add_noise(y, 0.01 * seed, seed) for seed in range(4)]
    replayed_results = [solve(operator, measurement, sigma=0.03) for measurement in measurements]
    for measurement, result in zip(measurements, replayed_results, strict=True):
        # A callback must run between the steps, so this solve is not captured.
        expected = solve(operator, measurement, sigma=0.03, callback=lambda *_: None)
        torch.testing.assert_close(result.x, expected.x, atol=1e-3, rtol=0)
        assert result.iterations == expected.iterations


@requires_cuda
def test_graph_is_replayed_until_the_fft_plans_are_freed():
    call_count = 0

    def compute_spectrum(x):
        nonlocal call_count
        call_count += 1
        return torch.fft.fft(x)

    graph_function = CudaGraphFunction(compute_spectrum, max_cache_size=2)
    inputs = torch.randn(5, 30, device="cuda")
    outputs = [graph_function(inputs.device, x) for x in inputs]
    assert call_count == 2
    torch.testing.assert_close(torch.stack(outputs), torch.fft.fft(inputs))
    torch.backends.cuda.cufft_plan_cache.clear()
    torch.testing.assert_close(graph_function(inputs.device, inputs[0]), outputs[0])
    assert call_count == 3


@dataclass
class FakeCudaState:
    """What the fake CUDA runtime has recorded, and whether its captures fail."""

    is_capturing: bool = False
    should_fail_capture: bool = False
    capture_count: int = 0
    overlapping_capture_count: int = 0
    replay_count: int = 0
    fft_plans: set = field(default_factory=set)


@pytest.fixture
def fake_cuda(monkeypatch):
    """Replace CUDA graphs and the cuFFT plan cache by fakes, so that the graph cache can be tested on a CPU."""
    state = FakeCudaState()

    @contextlib.contextmanager
    def capture_graph(*_, **__):
        if state.is_capturing:
            state.overlapping_capture_count += 1
        state.is_capturing = True
        state.capture_count += 1
        # Give another thread the time to start a capture.
        time.sleep(0.05)
        yield
        state.is_capturing = False
        if state.should_fail_capture:
            raise RuntimeError("operation not permitted when stream is capturing")

    class FakeGraph:
        def pool(self):
            return None

        def replay(self):
            state.replay_count += 1

    class FakePlanCache:
        max_size = 4096

        @property
        def size(self):
            return len(state.fft_plans)

    for name in ("device", "stream", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.backends.cuda, "cufft_plan_cache", {CPU: FakePlanCache()})
    monkeypatch.setattr(torch.fft, "fft", lambda x: state.fft_plans.add(x.shape))
    monkeypatch.setattr(_graphs, "_can_replay_on", lambda _: True)
    yield state
    _graphs._get_device_state.cache_clear()


def test_captures_in_two_threads_do_not_overlap(fake_cuda):
    barrier = threading.Barrier(2, timeout=30)

    def call_twice(graph_function):
        for _ in range(2):
            barrier.wait()
            graph_function(CPU, torch.ones(1))

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(call_twice, [CudaGraphFunction(torch.neg, 1), CudaGraphFunction(torch.abs, 1)]))
    assert fake_cuda.capture_count == 2
    assert fake_cuda.overlapping_capture_count == 0


def test_function_runs_eagerly_after_a_failed_capture(fake_cuda):
    fake_cuda.should_fail_capture = True
    graph_function = CudaGraphFunction(torch.neg, 1)
    assert [float(graph_function(CPU, torch.tensor(value))) for value in (1, 2, 3)] == [-1, -2, -3]
    assert fake_cuda.capture_count == 1
    assert fake_cuda.replay_count == 0


def test_cleared_and_refilled_fft_plan_cache_invalidates_the_graph(fake_cuda):
    graph_function = CudaGraphFunction(torch.neg, 2)
    for _ in range(3):
        graph_function(CPU, torch.ones(1))
    assert fake_cuda.replay_count == 2
    fake_cuda.fft_plans = set(range(50))
    graph_function(CPU, torch.ones(1))
    assert fake_cuda.replay_count == 2
