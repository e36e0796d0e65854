"""MkDocs hooks that bring the README, the examples and other files from outside docs/ into the site.

Links in the repository are written to work where it is browsed, so those that cross the edge of docs/ change here.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}
_PLAIN_FILES = "LICENSE", "CITATION.cff", "examples/folders_to_plot.ipynb"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in _PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    for source in _PLAIN_FILES:
        files.append(File.generated(config, source, abs_src_path=str(ROOT / source)))
    for example in sorted(ROOT.glob("examples/*.py")):
        text = f"# `examples/{example.name}`\n\n```python\n{example.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{example.stem}.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri in _PAGES.values():
        return markdown.replace("](docs/", "](")
    if "/" not in page.file.src_uri:
        return re.sub(r"(\]\(examples/\w+)\.py\)", r"\1.md)", markdown.replace("](../", "]("))
    return markdown
