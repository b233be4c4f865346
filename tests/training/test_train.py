import h5py
import numpy as np
import pytest
import tifffile
import torch
from deepinv import physics

from pnp_wne import load_denoiser, operators, save_denoiser, solve, train
from pnp_wne.cli import main
from tests.helpers import add_noise, compute_psnr, generate_mask, load_photo
from tests.training.helpers import build_small_unet, simulate_exposure


def build_user_backbone():
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(16, 1, 3, padding=1)
    )


def test_user_backbone_learns_from_noisy_pairs_and_is_reloaded(tmp_path):
    # Small exposures give small patches, which keeps the many steps fast.
    for exposure_index, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        for scene_index in range(3):
            exposure = simulate_exposure(2 * scene_index + exposure_index)
            tifffile.imwrite(tmp_path / name / f"{scene_index}.tif", exposure[8:48])
    path = tmp_path / "model.safetensors"
    pairs = (tmp_path / "a", tmp_path / "b")
    trained = train(pairs=pairs, backbone=build_user_backbone(), steps=600, output=path, device="cpu")
    clean = load_photo(64)
    y = add_noise(clean, 0.15, 99)
    assert compute_psnr(trained(y).detach(), clean) > compute_psnr(y, clean) + 2
    assert torch.equal(load_denoiser(path, build_user_backbone())(y), trained(y))
    assert (tmp_path / "model.loss.png").exists()
    with pytest.raises(ValueError, match="backbone="):
        load_denoiser(path)


def test_fine_tuning_starts_from_the_bundled_prior(pairs, tmp_path):
    path = tmp_path / "model.safetensors"
    train(pairs=pairs, steps=3, output=path)
    clean = load_photo(64)
    y = add_noise(clean, 0.1, 99)
    assert compute_psnr(solve(physics.Denoising(), y, path).x, clean) > compute_psnr(y, clean) + 4
    assert compute_psnr(solve(operators.inpainting(generate_mask(64, 64)), clean, path, sigma=0).x, clean) > 25
    record = load_denoiser(path).record
    assert record["data"] == "noisy pairs"
    assert abs(record["gain_over_shipped"]) < 0.5


def test_command_reports_a_negative_gain_for_an_untrained_model(pairs, tmp_path, capsys):
    path = tmp_path / "model.safetensors"
    command = ["train", "--pairs", *map(str, pairs), "--from-scratch", "--steps", "1", "-o", str(path)]
    assert main(command) == 0
    assert "does not beat the bundled prior: -" in capsys.readouterr().out


def test_existing_output_is_replaced_only_with_overwrite(pairs, tmp_path):
    path = tmp_path / "model.safetensors"
    save_denoiser(build_small_unet(), path)
    original_content = path.read_bytes()
    for start in (None, path):
        with pytest.raises(ValueError, match="overwrite"):
            train(pairs=pairs, steps=3, output=path, start=start)
    assert path.read_bytes() == original_content
    train(pairs=pairs, steps=3, output=path, start=path, overwrite=True)
    assert load_denoiser(path).record["steps"] == 3


def test_existing_loss_plot_is_not_replaced_without_overwrite(pairs, tmp_path):
    (tmp_path / "model.loss.png").write_bytes(b"unrelated")
    with pytest.raises(ValueError, match=r"model\.loss\.png exists.*overwrite"):
        train(pairs=pairs, steps=3, output=tmp_path / "model.safetensors")
    assert (tmp_path / "model.loss.png").read_bytes() == b"unrelated"


def test_bursts_in_tiff_and_hdf5_have_the_same_fingerprint(tmp_path):
    burst = np.stack([simulate_exposure(seed, 40) for seed in range(5)])
    tifffile.imwrite(tmp_path / "burst.tif", burst)
    with h5py.File(tmp_path / "burst.h5", "w") as file:
        file["frames"] = burst
    tiff_record = train(bursts=tmp_path / "burst.tif", steps=1).record
    hdf5_record = train(bursts=tmp_path / "burst.h5", steps=1).record
    assert tiff_record["fingerprint"] == hdf5_record["fingerprint"]


@pytest.mark.parametrize(("channel_count", "expected_channel_count"), [(2, 1), (3, 3), (4, 1)])
def test_only_three_channels_train_a_color_model(tmp_path, channel_count, expected_channel_count):
    np.save(tmp_path / "a.npy", 1e-9 * np.dstack([simulate_exposure(seed, 32) for seed in range(channel_count)]))
    assert train(clean=tmp_path, steps=3, from_scratch=True).channels == expected_channel_count


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("9.tif", simulate_exposure(9), "no file of the same name.*9.tif"),
        ("1.tif", simulate_exposure(9)[1:], "1.tif differ in shape"),
        ("1.tif", simulate_exposure(2), "1.tif are identical"),
        ("1.tif", np.roll(simulate_exposure(9), 3, 1), "1.tif is displaced"),
        ("1.tif", np.nan * simulate_exposure(9), "1.tif contains NaN"),
        ("1.tif", 0 * simulate_exposure(9), "1.tif is blank"),
    ],
)
def test_invalid_pair_is_rejected_with_its_file_name(pairs, name, content, message):
    tifffile.imwrite(pairs[1] / name, content)
    with pytest.raises(ValueError, match=message):
        train(pairs=pairs, steps=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clean": "images"}, "exactly one of.*clean='images'"),
        ({"start": "grey", "from_scratch": True}, "start='grey' cannot be combined"),
        ({"steps": 0}, "steps is 0"),
        ({"minutes": -1}, "minutes is -1"),
        ({"output": "model.pt"}, "model.pt must be a file that ends in .safetensors"),
    ],
)
def test_invalid_argument_is_rejected_with_its_value(pairs, options, message):
    with pytest.raises(ValueError, match=message):
        train(pairs=pairs, **options)
