"""Lets the same pages read well both in the repository and as the site that MkDocs builds."""

import re
from pathlib import Path

from mkdocs.structure.files import File

CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"


def on_files(files, config):
    text = CHANGELOG.read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=text))


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md")
    # The site does not hold the repository's other files, so it gives their paths.
    markdown = re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", _path_for_link, markdown)
    # A table's code spans need `\|` on GitHub, but Python-Markdown would show the backslash.
    return re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown, flags=re.M)


def _path_for_link(link):
    label, path = link.groups()
    return f"`{path}`" if label.startswith("`") else f"{label} (`{path}`)"
