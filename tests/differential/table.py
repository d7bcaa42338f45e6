"""Writes the tables of docs/programs.md from the matrix. Run `python -m tests.differential.table` to update them."""

from tests.differential.matrix import GROUPS
from tests.support.files import ROOT

PAGE = ROOT / "docs/programs.md"


def tables():
    sections = []
    for heading, programs in GROUPS.items():
        rows = "".join(f"| {program.name} | {program.mid_epoch} | {program.epoch_end} |\n" for program in programs)
        sections.append(
            f"## {heading}\n\n| Program | Resumed mid-epoch | Resumed at an epoch's end |\n|---|---|---|\n{rows}"
        )
    return "\n".join(sections)


if __name__ == "__main__":
    introduction = PAGE.read_text().partition(f"## {next(iter(GROUPS))}\n")[0]
    PAGE.write_text(introduction + tables())
