"""Gives the site what is written elsewhere: the README, the changelog and the commands' help."""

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
    """The program's own help, and then a section with that of each command."""
    root = typer.main.get_command(app)
    sections = [help_of(root, "shardwire")]
    for name, command in root.commands.items():
        sections += [f"## {name}", help_of(command, f"shardwire {name}")]
    return "\n\n".join(sections)


def help_of(command, name):
    settings = {**app.info.context_settings, "terminal_width": 90}
    context = command.make_context(name, [], resilient_parsing=True, **settings)
    return f"```text\n{command.get_help(context)}\n```"
