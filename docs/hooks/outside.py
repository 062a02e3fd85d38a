"""Brings into the site what lies outside `docs/`: the README, the changelog and linked code."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    shown: set[str] = set()

    def relinked(text: str, folder: str) -> str:
        """`text`, from that folder of the repository, with its links as the site needs them."""

        def target(link: re.Match[str]) -> str:
            path = posixpath.normpath(posixpath.join(folder, link[0]))
            if path.startswith("docs/"):
                return path.removeprefix("docs/")
            if path in PAGES:
                return PAGES[path]
            shown.add(path)
            return f"files/{path}.md"

        return LINK.sub(target, text)

    for file in files.documentation_pages():
        if "/" not in file.src_uri:
            file.content_string = relinked(file.content_string, "docs")
    for source, name in PAGES.items():
        text = relinked((ROOT / source).read_text("utf-8"), ".")
        files.append(File.generated(config, name, content=text))
    for path in sorted(shown):
        page, unlisted = f"# {path}\n\n{listing(ROOT / path)}", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"files/{path}.md", content=page, inclusion=unlisted))
    return files


def listing(path: Path) -> str:
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix in (".py", ".toml"))
        return "\n".join(f"## {file.name}\n\n{listing(file)}" for file in files)
    return f"````{path.suffix[1:] or 'text'}\n{path.read_text('utf-8')}````\n"
