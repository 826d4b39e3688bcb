"""Times PyTorch on the work of the benchmarks `transformer` and `attention`, or repeats the first's loss curve.

The models keep f32 weights under bf16 autocast, with fused AdamW and clipping, as PyTorch's users train.
A GPU's steps are timed back to back, so that the host's work hides behind the step before.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from pytorch import Work, kernel_ms, wall_ms
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY = 768, 12, 50304


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(WIDTH, 3 * WIDTH), "c_proj": nn.Linear(WIDTH, WIDTH)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(WIDTH, 4 * WIDTH), "c_proj": nn.Linear(4 * WIDTH, WIDTH)})

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attn.c_attn(self.ln_1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(1024, WIDTH)
        self.h, self.ln_f = nn.Sequential(*(Block() for _ in range(12))), nn.LayerNorm(WIDTH)
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.ln_f(self.h(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]))
        return functional.cross_entropy(
            functional.linear(x, self.wte.weight).flatten(0, 1), targets.flatten()
        )


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class SmolBlock(nn.Module):
    """One product for q, k and v and one for gate and up, which is faster than transformers' layout."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(576, 1e-5), nn.RMSNorm(576, 1e-5)
        self.qkv, self.project = nn.Linear(576, 15 * 64, bias=False), nn.Linear(576, 576, bias=False)
        self.gate_up, self.down = nn.Linear(576, 2 * 1536, bias=False), nn.Linear(1536, 576, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (15, 64)).transpose(1, 2).split([9, 3, 3], 1)
        mixed = functional.scaled_dot_product_attention(
            rope(q, cos, sin), rope(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class SmolLm2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(49152, 576), nn.RMSNorm(576, 1e-5)
        self.blocks = nn.ModuleList(SmolBlock() for _ in range(30))
        nn.init.normal_(self.tokens.weight, std=0.02)
        angles = torch.arange(1024)[:, None] / 100_000 ** (torch.arange(32) / 32)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(tokens).to(torch.bfloat16 if tokens.is_cuda else torch.float32)
        for block in self.blocks:
            x = block(x, self.cos[: tokens.shape[1]], self.sin[: tokens.shape[1]])
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor, targets: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        loss = model(tokens, targets)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def steady_ms(work: Work, steps: int = 20) -> float:
    """The median of five runs of steps, with no wait for the GPU between the steps of a run."""
    samples = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for run in range(steps):
            work(run)
        torch.cuda.synchronize()
        samples.append(1e3 * (time.perf_counter() - start) / steps)
    return statistics.median(samples[1:])


def report_step(name: str, step: Work) -> None:
    """Prints the wall time, the kernels' time and the peak memory of a step that has been warmed up."""
    torch.cuda.reset_peak_memory_stats()
    wall = steady_ms(step, 3)
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(
        f"{name}: {wall:.1f} ms, of which kernels {kernel_ms(step, 3):.1f}; peak {peak:.2f} GiB", flush=True
    )


def time_steps(name: str, device: str, mode: str) -> None:
    gpu = device != "cpu"
    if gpu and mode == "compiled":
        # A graph cannot be captured after work on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    # A default device for the whole run would put a Python hook on every op.
    with torch.device(device):
        model = Gpt2() if name == "gpt2" else SmolLm2()
        tokens, targets = (torch.randint(49152, (8, 1024) if gpu else (2, 256)) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=gpu and mode == "compiled")
    if mode != "eager":
        model = torch.compile(model, mode="default" if mode == "compiled" else mode)

    def step(_: int) -> object:
        return train_step(model, optimizer, tokens, targets)

    def report(label: str, work: Work) -> None:
        ms = steady_ms(work) if gpu else wall_ms(work, gpu)
        peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if gpu else ""
        print(f"{name}, {label}: {ms:.2f} ms{peak}", flush=True)

    if gpu:
        step(0)
        torch.cuda.reset_peak_memory_stats()
    report(mode, step)
    if mode == "compiled" and gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step(0)
        report("compiled, with the whole step in a CUDA graph", lambda _: graph.replay())


def time_attention() -> None:
    shapes = [(8, 12, 12, 1024, 64), (8, 32, 8, 2048, 64), (1, 32, 8, 16384, 64), (4, 32, 8, 4096, 128)]
    for shape in [*shapes, (1, 32, 8, 16384, 128), (4, 8, 4, 4096, 256)]:
        time_attention_at(*shape)


def time_attention_at(batch: int, heads: int, kv_heads: int, length: int, size: int) -> None:
    q, k, v, dy = (
        torch.randn(batch, length, count, size, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for count in (heads, kv_heads, kv_heads, heads)
    )

    def work(_: int) -> object:
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, [q, k, v], dy)

    for backend in [nn.attention.SDPBackend.CUDNN_ATTENTION, nn.attention.SDPBackend.FLASH_ATTENTION]:
        with nn.attention.sdpa_kernel(backend):
            work(0)
            print(
                f"{batch}x{heads}/{kv_heads}x{length}x{size}, {backend.name}: {kernel_ms(work):.3f} ms;",
                f"{steady_ms(work, 10):.3f} ms of wall time in ten calls in a row",
                flush=True,
            )


def follow_curve(device: str, out: Path) -> None:
    model, run = Gpt2().to(device), load_file("curve.safetensors", device)
    model.load_state_dict(load_file("curve-start.safetensors", device))
    optimizer, losses = torch.optim.AdamW(model.parameters(), fused=True), []
    for lr, tokens, targets in zip(
        run["lr"].tolist(), run["inputs"].long(), run["targets"].long(), strict=True
    ):
        optimizer.param_groups[0]["lr"] = lr
        losses.append(train_step(model, optimizer, tokens, targets).item())
    ours = run["loss"].tolist()
    out.write_text(json.dumps({"candle-apex": ours, "PyTorch": losses}))
    worst = max(abs(a - b) / b for a, b in zip(ours, losses, strict=True))
    print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, ours to {ours[-1]:.4f}; at most {worst:.2%} apart")
    sys.exit(not worst <= 0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["gpt2", "smollm2", "attention", "curve"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--compile",
        nargs="?",
        choices=["eager", "compiled", "reduce-overhead"],
        const="compiled",
        default="eager",
        help="alone: torch.compile, then that as one CUDA graph; reduce-overhead: the compiler's own graphs",
    )
    parser.add_argument("--out", type=Path, default=Path("curve.json"), help="where both curves go")
    args = parser.parse_args()
    if args.work == "attention":
        with torch.device(args.device):
            time_attention()
    elif args.work == "curve":
        follow_curve(args.device, args.out)
    else:
        time_steps(args.work, args.device, args.compile)


if __name__ == "__main__":
    main()
