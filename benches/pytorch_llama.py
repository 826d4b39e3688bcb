"""Times compiled PyTorch on the Llamas of the benchmarks `transformer` and `finetuning`, on a GPU.

Each block is compiled alone, and so is the output layer with its loss. Attention is cuDNN's. Trained weights are f32 under
bf16 autocast, frozen ones are bf16, and the residual stream is bf16. `--fp8` needs torchao.
"""

import argparse
from dataclasses import dataclass

import torch
from pytorch_step import rope, steady_ms, train_step
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, HEADS, KV_HEADS, RANK = 128256, 32, 8, 16


@dataclass
class Sizes:
    width: int
    mlp_width: int
    layers: int


MODELS = {"1b": Sizes(2048, 8192, 16), "8b": Sizes(4096, 14336, 32)}


class Adapted(nn.Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(ins, outs, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self.lora_a, self.lora_b = nn.Linear(ins, RANK, bias=False), nn.Linear(RANK, outs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.lora_b(2 * self.lora_a(x))


def norm(width: int, lora: bool) -> nn.Module:
    return nn.RMSNorm(width, 1e-5, dtype=torch.bfloat16 if lora else torch.float32).requires_grad_(not lora)


class Block(nn.Module):
    def __init__(self, sizes: Sizes, lora: bool) -> None:
        super().__init__()

        def linear(ins: int, outs: int) -> nn.Module:
            return Adapted(ins, outs) if lora else nn.Linear(ins, outs, bias=False)

        width, keys = sizes.width, sizes.width // HEADS * KV_HEADS
        self.attention_norm, self.mlp_norm = norm(width, lora), norm(width, lora)
        self.q, self.k, self.v, self.project = (linear(width, outs) for outs in (width, keys, keys, width))
        self.gate, self.up = linear(width, sizes.mlp_width), linear(width, sizes.mlp_width)
        self.down = linear(sizes.mlp_width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x).bfloat16()
        q, k, v = (
            layer(normed).unflatten(2, (-1, 2 * cos.shape[1])).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(
            rope(q, cos, sin), rope(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x).bfloat16()
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


@torch.compile(dynamic=False)
def head_loss(last_norm: nn.Module, x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(last_norm(x), table).flatten(0, 1), targets.flatten())


class Llama(nn.Module):
    def __init__(self, sizes: Sizes, length: int, lora: bool) -> None:
        super().__init__()
        table = 0.02 * torch.randn(VOCABULARY, sizes.width)
        self.table = nn.Parameter(table.bfloat16() if lora else table, requires_grad=not lora)
        self.blocks = nn.ModuleList(Block(sizes, lora) for _ in range(sizes.layers))
        self.norm = norm(sizes.width, lora)
        pairs = sizes.width // HEADS // 2
        angles = torch.arange(length)[:, None] * 500_000 ** (-torch.arange(pairs) / pairs)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.table).bfloat16()
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return head_loss(self.norm, x, self.table, targets)


def time_steps(sizes: Sizes, rows: int, length: int, lora: bool, fp8: bool) -> str:
    with torch.device("cuda"):
        model = Llama(sizes, length, lora)
        tokens, targets = torch.randint(VOCABULARY, (2, rows, length))
    if fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model)
    for block in model.blocks:
        block.compile(dynamic=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    backends = [nn.attention.SDPBackend.CUDNN_ATTENTION, nn.attention.SDPBackend.FLASH_ATTENTION]
    with nn.attention.sdpa_kernel(backends, set_priority=True):
        train_step(model, optimizer, tokens, targets)
        torch.cuda.reset_peak_memory_stats()
        ms = steady_ms(lambda _: train_step(model, optimizer, tokens, targets), 2)
    return f"{ms:.1f} ms, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("rows", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("--lora", action="store_true", help="train adapters on all seven projections")
    parser.add_argument("--fp8", action="store_true", help="with torchao's scales for each tensor")
    args = parser.parse_args()
    print(time_steps(MODELS[args.model], args.rows, args.length, args.lora, args.fp8))


if __name__ == "__main__":
    main()
