"""MkDocs hooks that let the pages be written as plain Markdown in the repository, and still work in the site.

A file or folder outside docs/ that is linked to, such as `../examples/train_ctc.py`, gets a page under `repository/`.
"""

import os
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
RELATIVE_TARGET = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
PICTURES = {".png", ".svg"}


def on_files(files, config):
    unread = [(file, DOCS / file.src_uri) for file in files.documentation_pages()]
    while unread:
        page, source = unread.pop()
        page.content_string, linked = relink(page.content_string, source)
        for path in linked:
            uri = place_in_site(path)
            if path.is_relative_to(DOCS) or files.get_file_from_path(uri):
                continue
            if not path.exists():
                raise PluginError(f"{source} links to {path}, which does not exist.")
            if path.suffix in PICTURES:
                files.append(File.generated(config, uri, abs_src_path=str(path)))
            else:
                added = File.generated(config, uri, content=as_markdown(path))
                files.append(added)
                unread.append((added, path))
    return files


def on_page_markdown(markdown, **_):
    """GitHub needs a bar escaped in a table's code, where Python-Markdown would show the backslash."""

    def unescape(row):
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    return re.sub(r"^\|.*", unescape, markdown, flags=re.MULTILINE)


def relink(markdown, source):
    """The Markdown of `source` with its links pointing into the site, and the paths that they pointed to."""
    folder = source if source.is_dir() else source.parent
    linked = []

    def replace(target):
        path = (folder / target[0]).resolve()
        linked.append(path)
        return os.path.relpath(place_in_site(path), Path(place_in_site(source)).parent)

    if source.is_file() and source.suffix != ".md":
        return markdown, linked  # In code, `table[key](argument)` is no link.
    parts = re.split(r"(```.*?```|`[^`\n]*`)", markdown, flags=re.DOTALL)
    parts[::2] = [RELATIVE_TARGET.sub(replace, prose) for prose in parts[::2]]
    return "".join(parts), linked


def place_in_site(path):
    if path == DOCS:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # MkDocs leaves out names that start with a dot, such as .ci.
    name = "/".join(part.lstrip(".") for part in path.relative_to(ROOT).parts)
    return f"repository/{name}" if path.suffix in {".md", *PICTURES} else f"repository/{name}.md"


def as_markdown(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not is_build_output(child))
        return title + "".join(f"- [`{name}`]({name})\n" for name in names)
    return f"{title}`````{path.suffix.lstrip('.')}\n{path.read_text(encoding='utf-8')}\n`````\n"


def is_build_output(path):
    return path.name.startswith(".") or path.name in {"__pycache__", "build"} or path.suffix in {".egg-info", ".so"}
