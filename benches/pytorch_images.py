"""Times ResNet-50 on a folder of JPEGs, as `candle-apex vision` trains it: torchvision's loader, and compiled PyTorch.

The workers decode with libjpeg-turbo and crop bytes, and the GPU normalises them, which is torchvision's fast way.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch import Tensor
from torchvision.transforms import v2

BATCH = 128
WARM_UP_STEPS = 40
TIMED_STEPS = 300


def compiled_step(classes: int) -> Callable[[Tensor, Tensor], None]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50(num_classes=classes).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    mean = torch.tensor([0.485, 0.456, 0.406], device="cuda").view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225], device="cuda").view(3, 1, 1)

    @torch.compile(mode="reduce-overhead")
    def loss(images: Tensor, labels: Tensor) -> Tensor:
        inputs = ((images / 255 - mean) / std).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(inputs), labels)

    def step(images: Tensor, labels: Tensor) -> None:
        loss(images.cuda(non_blocking=True), labels.cuda(non_blocking=True)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step(torch.zeros(BATCH, 3, 224, 224, dtype=torch.uint8), torch.zeros(BATCH, dtype=torch.int64))
    return step


def measure(folder: Path, step: Callable[[Tensor, Tensor], None]) -> None:
    crop = v2.Compose(
        [v2.RandomResizedCrop(224, scale=(0.35, 1.0), ratio=(1.0, 1.0)), v2.RandomHorizontalFlip()]
    )
    images = torchvision.datasets.ImageFolder(folder / "train", crop, loader=torchvision.io.decode_image)
    workers = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(images, BATCH, shuffle=True, num_workers=workers, pin_memory=True)
    batches = iter(loader)
    for _ in range(WARM_UP_STEPS):
        step(*next(batches))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step(*next(batches))
    torch.cuda.synchronize()
    print(
        f"{TIMED_STEPS * BATCH / (time.perf_counter() - start):.0f} images a second, with {workers} workers"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `benches/inputs.py` writes it")
    folder = parser.parse_args().folder
    measure(folder, compiled_step(len(list((folder / "train").iterdir()))))


if __name__ == "__main__":
    main()
