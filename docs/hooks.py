"""MkDocs hooks that generate the command reference, add the changelog, and show mkdocstrings the installed layout."""

import argparse
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
COMMAND_MARKER = "<!-- hooks.py inserts the arguments of each command here. -->"

# It is deleted when the interpreter exits.
_source_directory = TemporaryDirectory(prefix="pnp-wne-docs-")


@event_priority(100)
def on_config(config: MkDocsConfig) -> None:
    """Copy the source into the layout of the wheel, before mkdocstrings reads `config`.

    mkdocstrings reads the source without running it, so it would not see that `pnp_wne.__path__` includes the
    top-level directories `operators` and `samplers`.
    """
    package_directory = Path(_source_directory.name) / "pnp_wne"
    shutil.rmtree(package_directory, ignore_errors=True)
    ignore = shutil.ignore_patterns("*.pyi", "*.safetensors", "__pycache__")
    shutil.copytree(ROOT / "pnp_wne", package_directory, ignore=ignore)
    for name in ("operators", "samplers"):
        shutil.copytree(ROOT / name, package_directory / name, ignore=ignore)
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = [_source_directory.name]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the repository's changelog to `files`, with its links relative to the manual."""
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace `COMMAND_MARKER` in the `markdown` of a page by the command reference."""
    if COMMAND_MARKER not in markdown:
        return markdown
    # Document this checkout, even if another version is installed.
    sys.path.insert(0, str(ROOT))
    from pnp_wne.cli import build_parser

    return markdown.replace(COMMAND_MARKER, format_commands(build_parser()))


def format_commands(parser: argparse.ArgumentParser) -> str:
    """Return a Markdown section for each subcommand of `parser`, with a table for each group of arguments."""
    (subparsers,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    paragraphs = []
    for name, command in subparsers.choices.items():
        paragraphs += [f"## pnp-wne {name}", _format_help_text(command.description)]
        for group in command._action_groups:
            actions = [action for action in group._group_actions if action.dest != "help"]
            if not actions:
                continue
            paragraphs.append(f"**{group.title[0].upper()}{group.title[1:]}.** {_format_help_text(group.description)}")
            rows = [_format_argument_row(action) for action in actions]
            paragraphs.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(paragraphs)


def _format_argument_row(action: argparse.Action) -> str:
    """Return the table row of one argument, with its syntax as in `--help`."""
    syntax = argparse.HelpFormatter("")._format_action_invocation(action)
    requirement = " (required)" if action.required else ""
    return f"| `{syntax}`{requirement} | {_format_help_text(action.help)} |"


def _format_help_text(text: str | None) -> str:
    """Set the flags that `text` mentions as code."""
    return re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", text or "")
