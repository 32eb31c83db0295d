#!/usr/bin/env python3
"""Puts the table that compare.py prints, from standard input, into docs/performance.md, and draws its chart."""

import math
import re
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

DOCS = Path(__file__).resolve().parent.parent / "docs"
TABLE = re.compile(r"(?<=<!-- bench/run writes this table -->\n).*?(?=<!-- end -->)", re.DOTALL)

# The chart, in pixels. Ratios lie on a logarithmic axis.
ROW, TOP, LEFT, OCTAVE = 18, 52, 190, 70
TICKS = [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4]


class Case(NamedTuple):
    name: str
    times: list[str]
    """Of Open MPI, UCX, MPICH and Telpher."""
    ratio: float
    is_steady: bool


def parse(text: str) -> list[Case]:
    rows = (line.split() for line in text.splitlines())
    return [
        Case(row[0], row[2:6], float(row[6]), len(row) == 7)
        for row in rows
        if len(row) >= 7 and "/" in row[0] and row[6] != "-"
    ]


def table(cases: list[Case]) -> str:
    lines = ["| Case | Open MPI | UCX | MPICH | Telpher | Ratio |", "| --- |" + " ---: |" * 5]
    for case in cases:
        times = " | ".join(f"{int(time):,}" if time != "-" else "" for time in case.times)
        ratio = f"**{case.ratio:.2f}**" if case.ratio > 1 else f"{case.ratio:.2f}"
        lines.append(f"| `{case.name}`{'' if case.is_steady else ' †'} | {times} | {ratio} |")
    ratios = [case.ratio for case in cases if "+" not in case.name]
    mean = f"The geometric mean of the {len(ratios)} cases without a `+` is {geometric_mean(ratios):.2f}."
    return "\n".join([*lines, "", mean, ""])


def place(ratio: float) -> int:
    return round(LEFT + OCTAVE * math.log2(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]))


def chart(cases: list[Case]) -> str:
    width, bottom, even = place(TICKS[-1]) + 50, TOP + ROW * len(cases), place(1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 10}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="18">Telpher\'s time over the fastest peer\'s. Left of 1 is faster.</text>',
    ]
    for tick in TICKS:
        x, label = place(tick), f"{tick:g}" if tick >= 1 else f"1/{1 / tick:g}"
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="{"#444" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x}" y="{TOP - 10}" text-anchor="middle">{label}</text>')
    for row, case in enumerate(cases):
        x, y, colour = place(case.ratio), TOP + ROW * row, "#d55e00" if case.ratio > 1 else "#0072b2"
        parts.append(f'<text x="{LEFT - 12}" y="{y + 13}" text-anchor="end">{case.name}</text>')
        parts.append(f'<rect x="{min(x, even)}" y="{y + 3}" width="{abs(x - even)}" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{max(x, even) + 5}" y="{y + 13}">{case.ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    # The peers never sleep, so that case has nothing to be compared with.
    cases = [case for case in parse(sys.stdin.read()) if not case.name.endswith("+asleep")]
    page = DOCS / "performance.md"
    text = page.read_text()
    if not cases or not TABLE.search(text):
        sys.exit("publish.py: there are no figures, or the page has no place for them")
    page.write_text(TABLE.sub(lambda _: table(cases), text))
    (DOCS / "performance.svg").write_text(chart(cases))


if __name__ == "__main__":
    main()
