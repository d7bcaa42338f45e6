"""Writes the table of patches into docs/architecture.md: python -m tests.support.patch_table."""

from lightning_ckpt.plugin import patches
from tests.support.files import ROOT

PAGE = ROOT / "docs/architecture.md"
HEADER = "| Owner | Methods | Why | If one moves, this is off |\n|---|---|---|---|\n"


def table():
    names = {}
    for patch in patches.TABLE:
        names.setdefault((patch.owner, patch.purpose, patch.feature), []).append(f"`{patch.name}`")
    rows = [
        f"| `{owner.value}` | {', '.join(methods)} | {purpose} | {_effect(feature)} |\n"
        for (owner, purpose, feature), methods in names.items()
    ]
    return HEADER + "".join(rows)


def _effect(feature):
    return (
        "(It refuses to start.)"
        if feature is patches.Feature.CHECKPOINTS
        else feature.value[0].upper() + feature.value[1:]
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + table())
