"""Lets the README and the pages link to files as they lie in the repository, and still work as a site."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files, config):
    """The README and the changelog become pages, and each linked file outside docs/ gets a page that shows it."""
    for name, page in PAGES.items():
        text = LINK.sub(lambda link: _from_docs(link[0]), (ROOT / name).read_text("utf-8"))
        files.append(File.generated(config, page, content=text))
    links = {link for page in files.documentation_pages() for link in LINK.findall(page.content_string)}
    for name in sorted(link[3:] for link in links if _is_shown(link)):
        text = f"# {name}\n\n````{Path(name).suffix[1:]}\n{(ROOT / name).read_text('utf-8')}````\n"
        files.append(File.generated(config, f"files/{name}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, **_):
    return LINK.sub(lambda link: f"files/{link[0][3:]}.md" if _is_shown(link[0]) else link[0], markdown)


def _from_docs(link):
    return link[len("docs/") :] if link.startswith("docs/") else PAGES.get(link, f"../{link}")


def _is_shown(link):
    return link.startswith("../") and (ROOT / link[3:]).is_file()
