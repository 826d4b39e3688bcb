"""Checks the `vision` subcommand against timm or transformers, on a real pretrained ResNet or ViT in f32.

The logits, loss and gradients of one batch must agree, and the exported folder must give the command's logits.
It needs torch, timm, transformers and the model; see docs/vision.md.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
from against_transformers import error
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForImageClassification

TOLERANCE = 1e-3


def write_images(folder: Path) -> None:
    """With ImageNet's number of classes, so that the model keeps its output layer."""
    torch.manual_seed(0)
    for part, classes in [("train", 1000), ("val", 4)]:
        for index in range(classes):
            (folder / part / f"{index:04}").mkdir(parents=True)
            patches = Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy())
            patches.resize((96, 96)).save(folder / part / f"{index:04}" / "image.png")


def load(name: str, is_timm: bool) -> nn.Module:
    if is_timm:
        return timm.create_model(("local-dir:" if Path(name).is_dir() else "hf-hub:") + name, pretrained=True)
    model, info = AutoModelForImageClassification.from_pretrained(name, output_loading_info=True)
    # PyTorch counts batches for a kind of momentum that these models do not use.
    if unclean := [key for keys in info.values() for key in keys if "num_batches_tracked" not in key]:
        sys.exit(f"transformers did not load {name} cleanly: {unclean}")
    return model


def logits_of(model: nn.Module, inputs: Tensor) -> Tensor:
    result = model(inputs.to(next(model.parameters()).dtype))
    return getattr(result, "logits", result)


def gradients(model: nn.Module, probe: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
    loss = functional.cross_entropy(logits_of(model.train(), probe["inputs"]), probe["targets"].long())
    return loss.detach(), list(torch.autograd.grad(loss, list(model.parameters())))


def probed_gradients(name: str, is_timm: bool, probe: dict[str, Tensor]) -> list[Tensor]:
    """In the order of the model's parameters, whose names in transformers may not be those of its files."""
    grads = {key.removeprefix("grad."): grad for key, grad in probe.items() if key.startswith("grad.")}
    if is_timm:
        return [grads[key] for key, _ in load(name, is_timm).named_parameters()]
    with tempfile.TemporaryDirectory() as scratch:
        AutoConfig.from_pretrained(name).save_pretrained(scratch)
        save_file(grads, Path(scratch, "model.safetensors"), {"format": "pt"})
        holder = AutoModelForImageClassification.from_pretrained(scratch)
    return [parameter.detach() for parameter in holder.parameters()]


def distance(grads: list[Tensor], exact: list[Tensor]) -> float:
    """The largest error of a gradient, as a share of its norm.

    A key's bias changes no attention weight. Its gradient is only rounding, and is left out.
    """
    pairs = [(own, right) for own, right in zip(grads, exact, strict=True) if right.norm() > 1e-10]
    return max(float((own - right).norm() / right.norm()) for own, right in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--command", default="cargo run --release --features cli -- vision")
    args = parser.parse_args()
    is_timm = "timm" in args.model
    with tempfile.TemporaryDirectory() as scratch:
        data, out, probe_file = (Path(scratch, name) for name in ["data", "out", "probe.safetensors"])
        write_images(data)
        flags = f"--model {args.model} --steps 3 --precision f32 --batch-size 4".split()
        # A ViT takes only its own size.
        if "vit" not in args.model:
            flags += ["--image-size", "96"]
        paths = ["--data", data, "--out", out, "--probe", probe_file]
        subprocess.run([*shlex.split(args.command), *flags, *paths], check=True)
        probe, exported = load_file(probe_file), load(str(out), is_timm).eval()
    model = load(args.model, is_timm).eval()
    with torch.no_grad():
        errors = {
            "logits": error(probe["first_logits"], logits_of(model.double(), probe["inputs"])),
            "logits of the export": error(probe["logits"], logits_of(exported, probe["inputs"])),
        }
    loss, exact = gradients(model, probe)
    errors["loss"] = error(probe["loss"], loss)
    ours = distance(probed_gradients(args.model, is_timm, probe), exact)
    # An input of a ReLU that is within rounding of zero may fall on either side, in any f32 program.
    theirs = distance(gradients(model.float(), probe)[1], exact)
    for name, value in errors.items():
        print(f"relative error {value:.1e}: {name}")
    print(f"relative error {ours:.1e}: any gradient; PyTorch's own in f32 is {theirs:.1e}")
    if not (max(errors.values()) <= TOLERANCE and ours <= max(TOLERANCE, 3 * theirs)):
        sys.exit("too far from PyTorch")


if __name__ == "__main__":
    main()
