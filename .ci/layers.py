"""Checks that the crate's imports point one way, as the table in docs/architecture.md says."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "src"

# These are to use nothing that a user's own code could not.
PUBLIC_API_ONLY = {"models", "hub"}


def rows_of_table() -> dict[str, int]:
    """The row of each module."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def code_of(path: Path) -> str:
    """Without comments, whose links may point anywhere."""
    return re.sub(r"//.*", "", path.read_text())


def first_segments(tree: str) -> Iterator[str]:
    """The names at the top level of a path that begins with `a::b` or with `{a::b, c}`."""
    depth, expects_name = 0, True
    for token in re.finditer(r"\w+|[{},]", tree):
        text = token.group()
        if text in "{}":
            depth += 1 if text == "{" else -1
        elif text == ",":
            expects_name = depth == 1
        elif expects_name:
            yield text
            expects_name = False
        if depth == 0:
            return


def roots_named_in(path: Path) -> set[str]:
    """The crate's top-level names that a file reaches, by `crate::` or by enough `super::`."""
    parts = path.relative_to(SOURCES).with_suffix("").parts
    depth = len(parts) - (parts[-1] == "mod")
    # Within a test module or a macro, `super` starts from somewhere else.
    code = re.sub(
        r"(?ms)^(mod tests|macro_rules!) .*?^}", lambda m: m.group().replace("super::", ""), code_of(path)
    )
    starts = re.finditer(rf"\bcrate::|(?<!::)(super::){{{depth}}}", code)
    return {name for start in starts for name in first_segments(code[start.end() :])}


def problems() -> Iterator[str]:
    rows, root = rows_of_table(), code_of(SOURCES / "lib.rs")
    public = set(re.findall(r"pub mod (\w+)", root))
    # What the root offers under a short name belongs to the module that it comes from.
    homes = {"device": "diagnosis"}
    for module, rest in re.findall(r"(?m)^pub use (\w+)::(.*);", root):
        homes |= dict.fromkeys(re.findall(r"\w+(?=[,}]|$)", rest), module)
    present = {path.stem for path in SOURCES.iterdir()} - {"lib"}
    for module in sorted(present ^ set(rows)):
        yield f"{module} is in only one of src/ and the table"
    for path in sorted(SOURCES.rglob("*.rs")):
        module = path.relative_to(SOURCES).with_suffix("").parts[0]
        for name in sorted(roots_named_in(path)) if module in rows else []:
            home, where = homes.get(name, name), path.relative_to(ROOT)
            if home != module and rows.get(home, -1) >= rows[module]:
                yield f"{where} imports {name}, which is not in a row above {module}"
            if module in PUBLIC_API_ONLY and name not in public and name not in homes:
                yield f"{where} imports {name}, which is private"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
