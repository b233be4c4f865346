"""Commands in several processes, which communicate over the loopback interface, and commands that are killed."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
import torch

from pnp_wne import backbones, load_denoiser, train
from pnp_wne.priors import read_container
from tests.cli.helpers import run_command
from tests.helpers import add_noise, load_photo

TIMEOUT_SECONDS = 300
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_worker(environment, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.exit(function(*arguments))


@pytest.fixture
def start_workers():
    """A function that starts processes with the environment that `torchrun` would give them.

    They are forked from one server, which saves importing PyTorch in each.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pnp_wne.cli._commands"])
    all_workers = []

    def start_processes(function, *arguments, world_size=2):
        port = find_free_port()
        workers = []
        for rank in range(world_size):
            environment = dict(ENVIRONMENT)
            if world_size > 1:
                environment.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                environment.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
            workers.append(context.Process(target=run_worker, args=(environment, function, arguments)))
            workers[-1].start()
        all_workers.extend(workers)
        return workers

    yield start_processes
    kill_workers(all_workers)


def kill_workers(workers):
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()


def kill_workers_when(workers, condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert all(worker.is_alive() for worker in workers)
        assert time.monotonic() < deadline
        time.sleep(0.01)
    kill_workers(workers)


def wait_for_exit_codes(workers):
    for worker in workers:
        worker.join(TIMEOUT_SECONDS)
    return [worker.exitcode for worker in workers]


def run_with_torchrun(line):
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()}"
    command = [sys.executable, *launcher.split(), "-m", "pnp_wne", *line.split()]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=TIMEOUT_SECONDS, check=False).returncode


def write_noisy_images(size):
    Path("in").mkdir()
    photo = load_photo(size)
    for index in range(12):
        np.save(f"in/{index:02}.npy", add_noise(photo, 0.05, index)[0, 0].numpy())


def test_two_processes_resume_killed_directory_despite_unreadable_file(start_workers):
    def get_output_times():
        return {path: path.stat().st_mtime_ns for path in Path("parallel").glob("[0-9]*")}

    write_noisy_images(20)
    line = "upscale in --device cpu --precision float32 -o"
    assert run_command(f"{line} serial") == 0
    kill_workers_when(start_workers(run_command, f"{line} parallel"), get_output_times)
    times_before_kill = get_output_times()
    assert len(times_before_kill) < 12
    Path("in/bad.npy").write_text("not an array")
    assert run_with_torchrun(f"{line} parallel") != 0
    assert times_before_kill.items() < get_output_times().items()
    for path in Path("serial").glob("[0-9]*"):
        np.testing.assert_allclose(np.load(Path("parallel", path.name)), np.load(path), atol=1e-4)


def test_two_processes_divide_time_points_of_one_stack(start_workers):
    counts = np.random.default_rng(0).poisson(100 * load_photo(32)[0, 0].numpy(), (5, 4, 32, 32)).astype(np.uint16)
    tifffile.imwrite("a.tif", counts, imagej=True, metadata={"axes": "TZYX"})
    line = "denoise a.tif --precision float32 -o"
    assert wait_for_exit_codes(start_workers(run_command, f"{line} parallel.tif")) == [0, 0]
    assert run_command(f"{line} serial.tif") == 0
    np.testing.assert_allclose(tifffile.imread("parallel.tif"), tifffile.imread("serial.tif"), atol=1)
    assert sorted(path.name for path in Path().iterdir()) == ["a.tif", "parallel.tif", "serial.tif"]


def test_killed_training_resumes_from_checkpoint(start_workers):
    write_noisy_images(96)
    checkpoint_path = Path("model.checkpoint")
    line = "train --clean in -o model.safetensors --minutes 0.08"
    kill_workers_when(start_workers(run_command, line, world_size=1), checkpoint_path.exists)
    saved_progress = read_container(checkpoint_path, "checkpoint")[0]["progress"]
    with pytest.raises(ValueError, match="not a pnp_wne model"):
        load_denoiser(checkpoint_path)
    assert run_command(f"{line} --seed 1") == 1
    assert run_command(line) == 0
    record = load_denoiser("model.safetensors").record
    assert record["curve"][: len(saved_progress["curve"])] == saved_progress["curve"]
    assert record["steps"] > saved_progress["steps"]
    assert not checkpoint_path.exists()


def build_small_backbone():
    return backbones.build("fdncnn", depth=3, width=16)


def train_from_rank_specific_weights():
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    model = train(clean="in", backbone=build_small_backbone(), minutes=0.03)
    torch.save([model.state_dict(), model.record["curve"]], f"{rank}.pt")


def test_two_processes_train_one_model_on_different_patches(start_workers):
    write_noisy_images(96)
    assert wait_for_exit_codes(start_workers(train_from_rank_specific_weights)) == [0, 0]
    weights, curve = torch.load("0.pt")
    other_weights, other_curve = torch.load("1.pt")
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    assert curve[0][2] != other_curve[0][2]
    assert curve[-1][3] < curve[0][3]


def train_twice_on_separate_disks():
    rank = os.environ["RANK"]
    # The first run must leave its checkpoint behind, as if it had been killed.
    with mock.patch.object(Path, "unlink"):
        for steps in (3, 6):
            output = f"disk{rank}/model.safetensors"
            model = train(clean="in", backbone=build_small_backbone(), steps=steps, output=output, overwrite=True)
    torch.save([model.state_dict(), [row[1] for row in model.record["curve"]]], f"{rank}.pt")


def test_two_processes_resume_from_checkpoint_that_only_rank_zero_has(start_workers):
    write_noisy_images(96)
    assert wait_for_exit_codes(start_workers(train_twice_on_separate_disks)) == [0, 0]
    weights_and_steps = torch.load("0.pt")
    torch.testing.assert_close(weights_and_steps, torch.load("1.pt"), rtol=0, atol=0)
    assert weights_and_steps[1] == [1, 2, 3, 4, 5, 6]
