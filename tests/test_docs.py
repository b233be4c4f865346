"""The manual's examples give the stated values, and its references, figures and defaults agree with the code."""

import ast
import re

import deepinv
import numpy as np
import pytest

import pnp_wne
from pnp_wne import Doubt, operators, samplers, simulation
from pnp_wne.modalities import _registry
from pnp_wne.priors import BUNDLED_PRIOR_NAMES, find_prior_card
from tests.documented_examples import (
    PAGES,
    ROOT,
    get_kernel,
    get_photo,
    list_commands,
    list_python_blocks,
    run_and_check_command,
    run_python_block,
    write_input_files,
)
from tests.helpers import load_photo, plan_solve, simulate_kspace

README = ROOT / "README.md"
MANUAL_PAGES = [page for page in PAGES if page != README]


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def list_table_rows(text):
    """Return the cells of each row of the Markdown tables in `text`."""
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:2] == "| "]


@pytest.fixture
def _input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input_files()


@pytest.mark.usefixtures("_input_files")
@pytest.mark.parametrize("page", [page for page in MANUAL_PAGES if list_commands(page)], ids=lambda page: page.name)
def test_commands_restore_their_inputs(page):
    for command in list_commands(page):
        run_and_check_command(command)


def test_readme_commands_are_among_those_of_the_manual():
    manual_commands = [command for page in MANUAL_PAGES for command in list_commands(page)]
    assert [command for command in list_commands(README) if command not in manual_commands] == []


@pytest.mark.usefixtures("_input_files")
@pytest.mark.parametrize("page", [page for page in PAGES if list_python_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_pass_their_assertions(page, monkeypatch):
    # One guide registers a modality.
    monkeypatch.setattr(_registry, "_MODALITIES", _registry._MODALITIES.copy())
    namespace = {}
    for source in list_python_blocks(page):
        ends_with_definition = isinstance(ast.parse(source).body[-1], ast.ClassDef)
        assert ends_with_definition or "assert" in source, f"This block checks no value:\n{source}"
        run_python_block(source, namespace)


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_into_the_manual_resolve(page):
    # The site's build checks the links between the manual's own pages.
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (ROOT / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", (ROOT / target).read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (target, anchor)


def test_api_reference_covers_every_export():
    overview = read_page("api.md")
    assert [name for name in pnp_wne.__all__ if f"`{name}`" not in overview] == []
    reference = "".join(path.read_text("utf-8") for path in (ROOT / "docs" / "reference").glob("*.md"))
    assert set(re.findall(r"^::: pnp_wne\.(\w+)", reference, re.MULTILINE)) >= set(pnp_wne.__all__)


def test_tables_list_every_doubt_and_bundled_prior():
    assert [doubt for doubt in Doubt if f"`{doubt.name}`" not in read_page("methods.md")] == []
    assert [name for name in BUNDLED_PRIOR_NAMES if f'| `"{name}"`' not in read_page("priors.md")] == []


def test_each_readme_result_is_one_row_of_the_benchmarks():
    benchmarks = read_page("benchmarks.md")
    sections = {section.split("\n")[0].lower().replace(" ", "-"): section for section in benchmarks.split("\n## ")}
    rows = [row for row in list_table_rows(README.read_text("utf-8")) if "benchmarks.md#" in row[0]]
    assert rows
    for task, *results in rows:
        figures = set(re.findall(r"([\d.,]+) (?:dB|ms)", " ".join(results)))
        section = sections[re.search(r"benchmarks\.md#([\w-]+)", task)[1]]
        assert len(figures) >= 2, task
        assert sum(figures <= set(row) for row in list_table_rows(section)) == 1, task


def build_modality_example(name):
    """Return an operator of the modality that the manual calls `name`, and a measurement."""
    photo = get_photo(32)
    if name == "Denoising":
        return deepinv.physics.Denoising(), photo
    if name == "Inpainting":
        return operators.inpainting(np.random.default_rng(0).random(photo.shape) < 0.5), photo
    if name == "Deconvolution":
        return operators.blur(get_kernel()), photo
    if name == "Super-resolution":
        return operators.downsampling(2), photo
    if name == "Volume deconvolution":
        return operators.blur(operators.psf(sigma=(1, 1, 1))), np.stack([photo] * 8)
    if name == "MRI":
        kspace = simulate_kspace(photo, 1)
        return operators.mri(kspace), kspace
    if name == "Tomography":
        operator = deepinv.physics.Tomography(20, 32, normalize=True)
        return operator, operator.A(load_photo(32))
    if name == "Nonlinear":
        return deepinv.physics.Physics(A=lambda x: x.tanh()), np.tanh(photo)
    if name in ("Phase retrieval", "JPEG"):
        rng = np.random.default_rng(0)
        operator = (
            operators.jpeg(30, peak=1) if name == "JPEG" else simulation.build_coded_diffraction((32, 32), 4, rng)
        )
        return operator, operator.A(load_photo(32))
    operator = deepinv.physics.LinearPhysics(A=lambda x, **_: x.cumsum(-1), img_size=(1, *photo.shape))
    return operator, photo.cumsum(-1)


MODALITY_ROWS = list_table_rows(read_page("defaults.md").split("\n## ")[0])[1:-1]


@pytest.mark.parametrize("row", MODALITY_ROWS, ids=lambda row: row[0])
def test_table_of_automatic_choices_matches_the_plan(row):
    name, _, method_name, step_counts, prior_names, *_ = row
    plan = plan_solve(*build_modality_example(name), sigma=0.02)
    assert type(plan.modality).__name__.lower() == re.sub("[ -]", "", name).lower()
    assert type(plan.method) is getattr(samplers, method_name)
    bounds = re.match(r"(\d+)(?: to (\d+))?", step_counts)
    assert int(bounds[1]) <= plan.annealing_step_count <= int(bounds[2] or bounds[1])
    card = find_prior_card(plan.modality.get_prior_domain())
    assert prior_names.startswith(f'`"{card.name}"`')


def test_table_of_automatic_choices_has_every_modality():
    assert len(MODALITY_ROWS) == len(_registry._MODALITIES)
