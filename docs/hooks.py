"""Gives the site what is written elsewhere: the README, the changelog and the commands' help."""

import inspect
import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from shardwire.cli import app

ROOT = Path(__file__).parents[1]
BORROWED = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
COMMANDS = "<!-- commands -->"


def on_files(files, config):
    for page, source in BORROWED.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace(COMMANDS, commands()) if COMMANDS in markdown else markdown


def commands():
    """A section for each command, with the text that its `--help` prints."""
    root = typer.main.get_command(app)
    sections = []
    for name, command in root.commands.items():
        context = command.make_context(
            f"shardwire {name}", [], resilient_parsing=True, **app.info.context_settings
        )
        context.terminal_width = 90
        summary = re.split(r"\n\s*\n", inspect.cleandoc(command.help))[0]
        sections.append(f"## {name}\n\n{summary}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)
