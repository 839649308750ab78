"""Includes follow the table of folders in docs/architecture.md, which has no cycle."""

import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def documented():
    """Each folder, and the folders that its row lets it include."""
    rows = re.findall(r"^\| `([\w/]+)/` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    by_name = {Path(folder).name: folder for folder, _ in rows}
    return {folder: {by_name[name] for name in re.findall(r"\w+", uses)} for folder, uses in rows}


def included(folders):
    def folder_of(path):
        return next((str(parent) for parent in Path(path).parents if str(parent) in folders), None)

    found = {folder: set() for folder in folders}
    for top in {Path(folder).parts[0] for folder in folders}:
        for path in (ROOT / top).rglob("*"):
            if path.suffix in (".h", ".cc", ".cu"):
                headers = re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
                own = folder_of(path.relative_to(ROOT))
                found[own] |= {folder_of(header) for header in headers} - {own, None}
    return found


def test_includes_are_as_documented():
    table = documented()
    assert "worker" in table
    assert included(table) == table


def test_dependencies_point_one_way():
    assert list(graphlib.TopologicalSorter(documented()).static_order())[-1] == "cli"
