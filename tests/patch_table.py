"""The page of all patches of other libraries. Running this file writes docs/patches.md."""

from pathlib import Path

from padlight.compat import patches
from padlight.compat.registry import Patch

PAGE = Path(__file__).parents[1] / "docs" / "patches.md"
PATCHES = [value for value in vars(patches).values() if isinstance(value, Patch)]

INTRODUCTION = """\
# Patches of other libraries

<!-- Written by `python tests/patch_table.py` from src/padlight/compat/patches.py. Do not edit. -->

This page lists everything that padlight changes in another library. Each patch of a class, a module or a setting goes
through one locked registry, which puts the original back when the last thread that needs the patch is done with it.
"""
SCOPES = {
    patches.AT_IMPORT: """\
These act before any code of padlight's runs in a Trainer, so they are made at import and never undone. The import also
registers `"ipu"` and `"static"` in Lightning's public registries. To do that for `pytorch_lightning` too, it imports
that package, and then gives Lightning back the logger and the warning class that this import replaces.""",
    patches.IN_TRACE: """\
None of these is in place during a replay. In any other thread, each stand-in calls the stock function. The tracing
thread also has a `sys.settrace` hook. Your model and the objects that its step reads hold stand-ins until the trace
ends, so do not use those from another thread meanwhile.""",
    patches.IN_EAGER_STEP: "Other threads keep the stock behaviour.",
    patches.IN_COMPILER: "Other threads keep the stock behaviour.",
    patches.IN_EXPORT: "Other threads get stock results from the stand-ins.",
    patches.SETTING: "These have one value for all threads, so other threads do see them until they are restored.",
    patches.ON_INSTANCE: "These change one object, and no class.",
}


def page():
    parts = [INTRODUCTION]
    for scope in dict.fromkeys(patch.scope for patch in PATCHES):
        rows = [
            f"| {patch.targets} | {patch.reason} | [{_link_text(patch.upstream)}]({patch.upstream}) |\n"
            for patch in PATCHES
            if patch.scope == scope
        ]
        parts.append(f"## {scope}\n\n{SCOPES[scope]}\n\n| What | Why | Upstream |\n|---|---|---|\n" + "".join(rows))
    return "\n".join(parts)


def _link_text(url):
    return "The fix" if "/pull/" in url else "Source"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
