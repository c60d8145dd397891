"""MkDocs' hooks. Pages link to files outside docs/, so the site gets a copy of each of those."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def _in_the_site(path):
    """A browser would download source code, where it shows a text file."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"{path.relative_to(ROOT)}{'' if path.suffix == '.md' else '.txt'}"


def on_files(files, config):
    pages = DOCS.rglob("*.md")
    linked = {(x.parent / link).resolve() for x in pages for link in LINK.findall(x.read_text())}
    for path in linked | {ROOT / "CHANGELOG.md"}:
        if path.is_file() and not path.is_relative_to(DOCS):
            files.append(File.generated(config, _in_the_site(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    source, folder = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent

    def moved(link):
        return os.path.relpath(_in_the_site((source / link[0]).resolve()), folder)

    return LINK.sub(moved, markdown)
