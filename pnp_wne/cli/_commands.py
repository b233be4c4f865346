"""Pass the parsed arguments of each command to its Python function, and print the result."""

import warnings
from typing import Any, cast

from .. import ReconstructionWarning
from ..restoration import FileResult, FileWarning, Task, restore_file, run_demo
from ..runtime import get_rank
from ._printing import EXPECTED_ERRORS, describe_error, print_error, print_file_result, print_ignored_paths, print_line


def _run_restoration(task: Task, arguments: dict[str, Any]) -> int:
    """Run `restore_file`, print each file's result as soon as it is known, and return the exit status."""
    printed_errors = []

    def print_result(file_result: FileResult) -> None:
        print_file_result(file_result)
        if file_result.error is not None:
            printed_errors.append(file_result.error)

    input_path = arguments.pop("input")
    output_path = arguments.pop("output")
    with warnings.catch_warnings():
        # The callback prints these.
        warnings.simplefilter("ignore", ReconstructionWarning)
        warnings.simplefilter("ignore", FileWarning)
        try:
            result = restore_file(input_path, output_path, task, callback=print_result, **arguments)
        except EXPECTED_ERRORS as error:
            if error in printed_errors:
                return 1
            raise
    if result.ignored_paths and get_rank() == 0:
        print_ignored_paths(input_path, result.ignored_paths)
    if result.skipped:
        print_line(f"Skipped {len(result.skipped)} finished files; --overwrite recomputes them.")
    if result.failed:
        print_error(f"{len(result.failed)} of {len(result.files)} files failed.")
        return 1
    return 0


def _run_training(arguments: dict[str, Any]) -> int:
    """Run `train`, print its summary, and return the exit status."""
    # The other commands do not need the training package.
    from ..training import train

    initial_denoiser = arguments.pop("denoiser", None)
    record = train(**arguments, start=initial_denoiser).record
    if get_rank() == 0:
        model_path = arguments["output"]
        plot_path = model_path.with_suffix(".loss.png")
        print_line(
            f"Trained for {record['steps']} steps. Use it with --denoiser {model_path}; the loss is in {plot_path}."
        )
        psnr_gain = record["gain_over_shipped"]
        comparison = "beats" if psnr_gain > 0 else "does not beat"
        print_line(f"On the held-out images it {comparison} the bundled prior: {psnr_gain:+.2f} dB.")
    return 0


def _run_demo(arguments: dict[str, Any]) -> int:
    """Run `run_demo`, print its summary, and return the exit status."""
    result = run_demo(**arguments)
    print_line(
        f"Kept {result.observed_fraction:.0%} of the pixels of a NASA photograph: PSNR {result.input_psnr:.1f} dB."
    )
    print_line(
        f"Reconstructed in {result.seconds:.1f} s with {result.iterations} denoiser calls: "
        f"PSNR {result.output_psnr:.1f} dB."
    )
    print_line(f"Before and after: {result.output_path}")
    return 0


def run_command(command: str, arguments: dict[str, Any]) -> int:
    """Run `command` with the `arguments` that the user specified, and return the exit status."""
    try:
        if command == "train":
            return _run_training(arguments)
        if command == "demo":
            return _run_demo(arguments)
        return _run_restoration(cast(Task, command), arguments)
    except EXPECTED_ERRORS as error:
        print_error(describe_error(error))
        return 1
