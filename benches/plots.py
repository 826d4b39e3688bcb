"""Draws the docs' pictures as SVG: loss curves, pipeline traces, or the README's table of steps."""

import argparse
import json
import math
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT = 760, 70, 740
BLUE, ORANGE, GREEN, GREY = "#2166ac", "#d95f02", "#1b9e77", "#999"


def text(x: float, y: float, words: str, anchor: str = "start", color: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}">{escape(words)}</text>'


def curves(files: list[Path]) -> tuple[list[str], float]:
    """From the file of `pytorch_step.py curve`, or from examples' `--metrics` files ending in .jsonl."""
    series: dict[str, list[float]] = {}
    for file in files:
        if file.suffix == ".jsonl":
            series[file.stem] = [json.loads(line)["loss"] for line in file.read_text().splitlines()]
        else:
            series |= json.loads(file.read_text())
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
    shapes += [
        text(at(step, 0)[0], 298, str(step), "middle")
        for step in range(0, steps + 1, 50 * math.ceil(steps / 500))
    ]
    for index, ((name, losses), color) in enumerate(zip(series.items(), [BLUE, ORANGE, GREEN], strict=False)):
        stroke = 3 - 2 * index / max(1, len(series) - 1)
        points = " ".join("{:.1f},{:.1f}".format(*at(step, loss)) for step, loss in enumerate(losses, 1))
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{stroke}"/>')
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


def steps(files: list[Path]) -> tuple[list[str], float]:
    """A bar for each time in the Markdown table whose head starts with "step"."""
    lines = files[0].read_text().split("\n| step", 1)[1].split("\n\n")[0].splitlines()
    (_, *modes), _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    shapes, left, y = [], 220, 0.0
    for model, *cells in rows:
        times = [float(cell.removesuffix(" ms")) for cell in cells]
        shapes.append(text(10, y + 20, f"{model}: one training step, shorter is better"))
        for index, (mode, ms) in enumerate(zip(modes, times, strict=True)):
            top, width = y + 30 + 22 * index, (RIGHT - left - 50) * ms / max(times)
            color = GREY if "PyTorch" in mode else BLUE
            shapes.append(f'<rect x="{left}" y="{top}" width="{width:.1f}" height="18" fill="{color}"/>')
            shapes += [text(left - 8, top + 13, mode, "end"), text(left + width + 6, top + 13, f"{ms:g} ms")]
        y += 36 + 22 * len(modes)
    return shapes, y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"curves": curves, "traces": traces, "steps": steps}
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    shapes, height = kinds[args.kind](args.files)
    size = f'width="{WIDTH}" height="{height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="#fff"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
