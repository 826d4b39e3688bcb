"""Draws the docs' pictures as SVG: loss curves from `pytorch_step.py curve`, or pipeline traces."""

import argparse
import json
import math
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT = 760, 70, 740
BLUE, ORANGE = "#2166ac", "#d95f02"


def text(x: float, y: float, words: str, anchor: str = "start", color: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}">{escape(words)}</text>'


def curves(files: list[Path]) -> tuple[list[str], float]:
    series: dict[str, list[float]] = json.loads(files[0].read_text())
    steps, top = max(map(len, series.values())), 2 * math.ceil(max(map(max, series.values())) / 2)

    def at(step: float, loss: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * step / steps, 280 - 260 * loss / top

    shapes = [text(10, 154, "loss"), text((LEFT + RIGHT) / 2, 316, "step", "middle")]
    for loss in range(0, top + 1, 2):
        y = at(0, loss)[1]
        shapes += [
            f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="#ddd"/>',
            text(LEFT - 8, y + 4, str(loss), "end"),
        ]
    shapes += [text(at(step, 0)[0], 298, str(step), "middle") for step in range(0, steps + 1, 50)]
    for index, ((name, losses), color) in enumerate(zip(series.items(), [BLUE, ORANGE], strict=True)):
        points = " ".join("{:.1f},{:.1f}".format(*at(step, loss)) for step, loss in enumerate(losses, 1))
        shapes.append(
            f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{3 - 2 * index}"/>'
        )
        shapes.append(text(RIGHT, 40 + 16 * index, name, "end", color))
    return shapes, 326


def traces(files: list[Path]) -> tuple[list[str], float]:
    """Each trace fills the width. Forward passes are blue, and a worker's later stages paler."""
    shapes, y = [], 0.0
    for file in files:
        events = [event for event in json.loads(file.read_text())["traceEvents"] if event["ph"] == "X"]
        workers, end = max(e["tid"] for e in events), max(e["ts"] + e["dur"] for e in events)
        shapes.append(text(10, y + 20, file.stem))
        shapes += [text(10, y + 42 + 22 * worker, f"worker {worker}") for worker in range(workers)]
        for event in events:
            x, width = LEFT + (RIGHT - LEFT) * event["ts"] / end, (RIGHT - LEFT) * event["dur"] / end - 1
            top, color = y + 6 + 22 * event["tid"], BLUE if event["cat"] == "forward" else ORANGE
            style = f'fill="{color}" opacity="{1 if event["args"]["stage"] < workers else 0.6}"'
            shapes.append(f'<rect x="{x:.1f}" y="{top}" width="{width:.1f}" height="20" {style}/>')
            shapes.append(text(x + width / 2, top + 14, str(event["args"]["micro_batch"]), "middle", "#fff"))
        y += 34 + 22 * workers
    return shapes, y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["curves", "traces"])
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    shapes, height = (curves if args.kind == "curves" else traces)(args.files)
    size = f'width="{WIDTH}" height="{height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="#fff"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
