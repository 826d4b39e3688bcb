"""Times PyTorch on the work of `cargo bench --bench transformer`, or repeats that benchmark's loss curve.

The models keep f32 weights under bf16 autocast, with fused AdamW and clipping, as PyTorch's users train.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from pytorch import Work, kernel_ms, wall_ms
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

WIDTH, HEADS, VOCABULARY = 768, 12, 50304


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(WIDTH, 3 * WIDTH), "c_proj": nn.Linear(WIDTH, WIDTH)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(WIDTH, 4 * WIDTH), "c_proj": nn.Linear(4 * WIDTH, WIDTH)})

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn.c_attn(self.ln_1(x)).split(WIDTH, 2)
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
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


class SmolLm2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        self.model = LlamaForCausalLM(
            LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
        )

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(tokens).logits.flatten(0, 1), targets.flatten())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor, targets: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        loss = model(tokens, targets)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def time_steps(name: str, gpu: bool, compiled: bool) -> None:
    model = Gpt2() if name == "gpt2" else SmolLm2()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=compiled)
    model = torch.compile(model) if compiled else model
    batch = torch.randint(49152, (2, 8, 1024) if gpu else (2, 2, 256))

    def step(_: int) -> object:
        return train_step(model, optimizer, batch[0], batch[1])

    def report(mode: str, work: Work) -> None:
        ms = wall_ms(work, gpu)
        peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if gpu else ""
        print(f"{name}, {mode}: {ms:.2f} ms{peak}", flush=True)

    if gpu:
        step(0)
        torch.cuda.reset_peak_memory_stats()
    report("compiled" if compiled else "eager", step)
    if compiled and gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step(0)
        report("compiled, with the whole step in a CUDA graph", lambda _: graph.replay())


def time_attention() -> None:
    q, k, v, dy = (torch.randn(8, 12, 1024, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    attend = functional.scaled_dot_product_attention
    for backend in [nn.attention.SDPBackend.FLASH_ATTENTION, nn.attention.SDPBackend.CUDNN_ATTENTION]:
        with nn.attention.sdpa_kernel(backend):
            torch.autograd.grad(attend(q, k, v, is_causal=True), [q, k, v], dy)
            ms = kernel_ms(lambda _: torch.autograd.grad(attend(q, k, v, is_causal=True), [q, k, v], dy))
        print(f"causal attention, {backend.name}, kernels: {ms:.3f} ms")


def follow_curve(device: str, out: Path) -> None:
    model, run = Gpt2(), load_file("curve.safetensors", device)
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
    parser.add_argument("--compile", action="store_true", help="under torch.compile, and as a CUDA graph")
    parser.add_argument("--out", type=Path, default=Path("curve.json"), help="where both curves go")
    args = parser.parse_args()
    torch.set_default_device(args.device)
    gpu = args.device != "cpu"
    if gpu:
        # A graph cannot be captured after work on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    if args.work == "attention":
        time_attention()
    elif args.work == "curve":
        follow_curve(args.device, args.out)
    else:
        time_steps(args.work, gpu, args.compile)


if __name__ == "__main__":
    main()
