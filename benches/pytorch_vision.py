"""Times PyTorch on the steps of `cargo bench --bench vision`.

On a GPU the models keep f32 weights under bf16 autocast, with channels last and cuDNN's timed search. On the CPU they are
in f32, and both layouts are timed.
"""

import argparse
from collections.abc import Callable

import torch
import torchvision
from pytorch import Work, wall_ms
from pytorch_step import steady_ms
from torch import Tensor, nn
from torch.nn import functional


class Level(nn.Module):
    def __init__(self, ins: int, outs: int, groups: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv3d(ins, outs, 3, padding=1), nn.GroupNorm(groups, outs)
        self.conv2, self.norm2 = nn.Conv3d(outs, outs, 3, padding=1), nn.GroupNorm(groups, outs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.norm2(self.conv2(functional.silu(self.norm1(self.conv1(x))))))


class UNet(nn.Module):
    """The crate's `UNet` for volumes, with its tensor names."""

    def __init__(self, widths: list[int], groups: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(Level(i, o, groups) for i, o in zip([1, *widths], widths, strict=False))
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * w, w, 2, 2) for w in reversed(widths[:-1]))
        self.up = nn.ModuleList(Level(2 * w, w, groups) for w in reversed(widths[:-1]))
        self.head = nn.Conv3d(widths[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(functional.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def build(name: str, gpu: bool, channels_last: bool) -> tuple[nn.Module, Callable[[], Tensor]]:
    """The model, and its loss on one batch."""
    if name == "unet":
        unet = UNet([32, 64, 128, 256], 8).to(memory_format=torch.channels_last_3d)
        volumes, masks = torch.randn(2, 1, 128, 128, 128), torch.rand(2, 1, 128, 128, 128)
        return unet, lambda: functional.binary_cross_entropy_with_logits(unet(volumes), masks)
    layout, batch = torch.channels_last if channels_last else torch.contiguous_format, 128 if gpu else 8
    model = getattr(torchvision.models, name)().to(memory_format=layout)
    images, labels = torch.randn(batch, 3, 224, 224).to(memory_format=layout), torch.randint(1000, (batch,))
    return model, lambda: functional.cross_entropy(model(images), labels)


def time_steps(name: str, device: str, mode: str, channels_last: bool) -> None:
    gpu = device != "cpu"
    if gpu and mode == "compiled":
        # A graph cannot be captured after work on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    with torch.device(device):
        model, loss = build(name, gpu, channels_last)
    if name == "unet":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=mode == "compiled")
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    if mode != "eager":
        loss = torch.compile(loss, mode="default" if mode == "compiled" else mode)

    def step(_: int) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
            value = loss()
        value.backward()
        if name == "unet":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    def report(label: str, work: Work) -> None:
        ms = steady_ms(work, 5) if gpu else wall_ms(work, gpu)
        peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if gpu else ""
        print(f"{name}, {label}: {ms:.2f} ms{peak}", flush=True)

    if gpu:
        step(0)
        torch.cuda.reset_peak_memory_stats()
    report(f"{mode}, channels {'last' if channels_last else 'first'}", step)
    if mode == "compiled" and gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step(0)
        report("compiled, with the whole step in a CUDA graph", lambda _: graph.replay())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet18", "resnet50", "unet"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--compile",
        nargs="?",
        choices=["eager", "compiled", "reduce-overhead"],
        const="compiled",
        default="eager",
        help="alone: torch.compile, then that as one CUDA graph; reduce-overhead: the compiler's own graphs",
    )
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    for channels_last in [True, False] if args.device == "cpu" else [True]:
        time_steps(args.model, args.device, args.compile, channels_last)


if __name__ == "__main__":
    main()
