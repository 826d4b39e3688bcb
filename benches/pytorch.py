"""Times PyTorch on the work of `cargo bench --bench kernels`.

usage: python benches/pytorch.py [--device cpu] [--compile] [WORD ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Work = Callable[[int], object]

W = 768
BLOCK = [W, W, 3 * W * W, 3 * W, W * W, W, W, W, 4 * W * W, 4 * W, 4 * W * W, W]
GPT2 = [50304 * W, 1024 * W, W, W] + 12 * BLOCK


def wall_ms(work: Work, gpu: bool) -> float:
    """From an idle device until it is idle again, host included."""
    wait: Callable[[], None] = torch.cuda.synchronize if gpu else lambda: None
    for run in range(4):
        work(run)
    samples: list[float] = []
    started = time.perf_counter()
    while len(samples) < 3 or (len(samples) < 200 and time.perf_counter() - started < 1.5):
        wait()
        start = time.perf_counter()
        work(len(samples))
        wait()
        samples.append(1e3 * (time.perf_counter() - start))
    return statistics.median(samples)


def kernel_ms(work: Work, runs: int = 16) -> float:
    """The sum of the kernels' own durations, without the gaps between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for run in range(runs):
            work(run)
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profile.key_averages())) / runs / 1e3


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(*shape, dtype=dtype).uniform_(-1, 1)


def parameters(sizes: list[int]) -> list[Tensor]:
    params = [random(size).requires_grad_() for size in sizes]
    for p in params:
        p.grad = random(len(p))
    return params


def adamw(sizes: list[int]) -> Work:
    optimizer = torch.optim.AdamW(parameters(sizes), fused=True)
    return lambda _: optimizer.step()


def scaled_adamw(device: str) -> Work:
    """As autocast trains: f32 weights and gradients."""
    params = parameters(GPT2)
    optimizer = torch.optim.AdamW(params, fused=True)
    # The gradients are unscaled in place again and again, so any other scale would make them vanish.
    scaler, loss = torch.GradScaler(device, init_scale=1.0), torch.ones(())

    def step(_: int) -> None:
        scaler.scale(loss)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return step


def l2norm() -> Work:
    tensors = [random(size) for size in GPT2]
    return lambda _: torch.nn.utils.get_total_norm(tensors, foreach=True)


def layer_norm(rows: int, width: int, dtype: torch.dtype, compiled: bool) -> Work:
    inputs = [[random(rows, width, dtype=dtype) for _ in range(2)] for _ in range(4)]
    weight, bias = (random(width, dtype=dtype).requires_grad_() for _ in range(2))

    def eager(x: Tensor) -> Tensor:
        return functional.layer_norm(x, [width], weight, bias)

    forward = torch.compile(eager, dynamic=False) if compiled else eager

    def step(run: int) -> None:
        x, dy = inputs[run % 4]
        torch.autograd.grad(forward(x.requires_grad_()), [x, weight, bias], dy)

    return step


def rows(device: str, compile_too: bool) -> Iterator[tuple[str, Callable[[], Work]]]:
    yield "AdamW, GPT-2, f32", partial(adamw, GPT2)
    yield "AdamW, 2,000 tensors of 4,096, f32", partial(adamw, [4096] * 2000)
    yield "check + unscale + clip + AdamW + scaler, GPT-2", partial(scaled_adamw, device)
    yield "l2norm, GPT-2, f32", l2norm
    on_gpu = [(32768, 768, "bf16"), (32768, 4096, "bf16"), (8192, 16384, "bf16")]
    for count, width, name in [(8192, 768, "f32"), (8192, 768, "bf16")] if device == "cpu" else on_gpu:
        work = partial(layer_norm, count, width, torch.float32 if name == "f32" else torch.bfloat16)
        yield f"LayerNorm forward + backward, {count}×{width}, {name}", partial(work, False)
        if compile_too:
            yield f"LayerNorm, compiled, {count}×{width}, {name}", partial(work, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="also time the norms under torch.compile")
    parser.add_argument("words", nargs="*", help="time only the rows whose names have one of these")
    args = parser.parse_args()
    gpu = args.device != "cpu"
    print(f"PyTorch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads. Medians, in ms.")
    print(f"{'work':<52} {'wall':>8} {'kernels':>8}")
    for name, make in rows(args.device, args.compile):
        if not args.words or any(word in name for word in args.words):
            # A default device for the whole run would put a Python hook on every op.
            with torch.device(args.device):
                work = make()
            wall = wall_ms(work, gpu)
            kernels = f"{kernel_ms(work):.3f}" if gpu else "-"
            print(f"{name:<52} {wall:>8.3f} {kernels:>8}", flush=True)
            del work


if __name__ == "__main__":
    main()
