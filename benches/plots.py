"""Draws the docs' pictures as SVG: curves of loss, accuracy or reward, pipeline traces, or the README's table of steps."""

import argparse
import json
import math
from html import escape
from itertools import cycle
from pathlib import Path

WIDTH, LEFT, RIGHT = 760, 70, 740
BLUE, ORANGE, GREEN, GREY = "#2166ac", "#d95f02", "#1b9e77", "#999"

Series = dict[str, list[tuple[float, float]]]


def text(x: float, y: float, words: str, anchor: str = "start", color: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}">{escape(words)}</text>'


def chart(series: Series, names: tuple[str, str], xs: range, ys: range) -> tuple[list[str], float]:
    """A line for each series. `xs` and `ys` are the ticks of the axes, which `names` label."""
    end = max(xs[-1], *(x for points in series.values() for x, _ in points))

    def at(x: float, y: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * x / end, 280 - 260 * (y - ys[0]) / (ys[-1] - ys[0])

    shapes = [text(10, 154, names[1]), text((LEFT + RIGHT) / 2, 316, names[0], "middle")]
    for tick in ys:
        y = at(0, tick)[1]
        shapes += [
            f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="#ddd"/>',
            text(LEFT - 8, y + 4, str(tick), "end"),
        ]
    shapes += [text(at(tick, 0)[0], 298, str(tick), "middle") for tick in xs]
    for index, ((name, values), color) in enumerate(zip(series.items(), cycle([BLUE, ORANGE, GREEN, GREY]))):
        stroke = 3 - 2 * index / max(1, len(series) - 1)
        points = " ".join("{:.1f},{:.1f}".format(*at(x, y)) for x, y in values)
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{stroke}"/>')
        shapes.append(text(RIGHT, 140 + 16 * index, name, "end", color))
    return shapes, 326


def metrics(file: Path, x: str, y: str) -> list[tuple[float, float]]:
    """From the lines of the command's `--metrics` file that have a `y`."""
    return [(line[x], line[y]) for line in map(json.loads, file.read_text().splitlines()) if y in line]


def curves(files: list[Path]) -> tuple[list[str], float]:
    """From the file of `pytorch_step.py curve`, or from the command's `--metrics` files ending in .jsonl."""
    series: Series = {}
    for file in files:
        if file.suffix == ".jsonl":
            series[file.stem] = metrics(file, "step", "loss")
        else:
            series |= {
                name: list(enumerate(losses, 1)) for name, losses in json.loads(file.read_text()).items()
            }
    steps, top = max(map(len, series.values())), max(y for points in series.values() for _, y in points)
    xs, ys = range(0, steps + 1, 50 * math.ceil(steps / 500)), range(0, 2 * math.ceil(top / 2) + 1, 2)
    return chart(series, ("step", "loss"), xs, ys)


def accuracy(files: list[Path]) -> tuple[list[str], float]:
    """From `--metrics` files of the `vision` subcommand."""
    series = {file.stem: [(x, 100 * y) for x, y in metrics(file, "epoch", "accuracy")] for file in files}
    epochs, percents = zip(*(point for points in series.values() for point in points), strict=True)
    xs = range(0, round(max(epochs)) + 1, math.ceil(max(epochs) / 20))
    ys = range(5 * int(min(percents) / 5), math.ceil(max(percents)) + 5, 5)
    return chart(series, ("epoch", "% right"), xs, ys)


def rewards(files: list[Path]) -> tuple[list[str], float]:
    """From the `--metrics` file of a `grpo` run whose rewards lie between 0 and 1."""
    series: Series = {"held-out prompts": [], "each step's prompts": []}
    for line in map(json.loads, files[0].read_text().splitlines()):
        name = "held-out prompts" if "validation_loss" in line else "each step's prompts"
        series[name].append((line["step"], 100 * line["reward"]))
    steps = len(series["each step's prompts"])
    return chart(series, ("step", "% right"), range(0, steps + 1, 10), range(0, 101, 20))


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
    kinds = {"curves": curves, "accuracy": accuracy, "rewards": rewards, "traces": traces, "steps": steps}
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    shapes, height = kinds[args.kind](args.files)
    size = f'width="{WIDTH}" height="{height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="#fff"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
