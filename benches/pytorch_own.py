"""Times compiled PyTorch on the models of `cargo bench --bench own_models`.

Each block is compiled. The weights are f32 under bf16 autocast, and the residual stream is bf16. A step has clipping
and fused AdamW.
"""

import argparse
import math

import torch
from pytorch_step import report_step
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 768
HEADS = 12
LAYERS = 12
DROPOUT = 0.1


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, is_t5: bool = False) -> Tensor:
    """Takes and gives `[batch, time, width]`. T5 drops weights, and does not scale its scores."""
    q, k, v = (x.unflatten(2, (HEADS, -1)).transpose(1, 2) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, bias, dropout_p=DROPOUT if is_t5 else 0.0, scale=1.0 if is_t5 else None
    )
    return mixed.transpose(1, 2).flatten(2)


class Compiled(nn.Module):
    """A module that `time_model` compiles."""


class Block(Compiled):
    """The layers that all three models have in a block."""

    def __init__(self, has_bias: bool) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, has_bias)
        self.out = nn.Linear(WIDTH, WIDTH, has_bias)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, has_bias)
        self.down = nn.Linear(4 * WIDTH, WIDTH, has_bias)

    def attention(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, 2)
        return self.out(attend(q, k, v, bias, is_t5=bias is not None))


def adaptive_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, [WIDTH], eps=1e-6) * (1 + scale) + shift


class DitBlock(Block):
    def __init__(self) -> None:
        super().__init__(has_bias=True)
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        parts = self.modulation(condition).chunk(6, 2)
        x = x + parts[2] * self.attention(adaptive_norm(x, parts[0], parts[1]))
        hidden = functional.gelu(self.up(adaptive_norm(x, parts[3], parts[4])), approximate="tanh")
        return x + parts[5] * self.down(hidden)


class Dit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Linear(16, WIDTH)
        self.time = nn.Sequential(nn.Linear(256, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.classes = nn.Embedding(1001, WIDTH)
        self.blocks = nn.ModuleList(DitBlock() for _ in range(LAYERS))
        self.modulation = nn.Linear(WIDTH, 2 * WIDTH)
        self.head = nn.Linear(WIDTH, 16)
        self.positions = 0.02 * torch.randn(256, WIDTH, dtype=torch.bfloat16)
        self.frequencies = 1000 * 1e-4 ** (torch.arange(128) / 128)
        self.latents = torch.randn(64, 4, 32, 32)
        self.labels = torch.randint(1000, (64,))

    def forward(self) -> Tensor:
        times = torch.rand(64, 1, 1, device=self.latents.device)
        noise = torch.randn_like(self.latents)
        angles = math.pi / 2 * times[:, None]
        noisy = self.latents * angles.cos() + noise * angles.sin()
        phases = times * self.frequencies
        of_time = self.time(torch.cat([phases.cos(), phases.sin()], 2))
        condition = functional.silu(of_time + self.classes(self.labels[:, None]))
        patches = noisy.view(64, 4, 16, 2, 16, 2).permute(0, 2, 4, 1, 3, 5).reshape(64, 256, 16)
        x = self.patches(patches) + self.positions
        for block in self.blocks:
            x = block(x, condition)
        scale, shift = self.modulation(condition).chunk(2, 2)
        predicted = self.head(adaptive_norm(x, scale, shift)).view(64, 16, 16, 2, 2, 4)
        return functional.mse_loss(predicted.permute(0, 5, 1, 3, 2, 4).reshape(noise.shape).float(), noise)


class VitBlock(Block):
    def __init__(self) -> None:
        super().__init__(has_bias=True)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Linear(16 * 16 * 3, WIDTH)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(197, WIDTH))
        self.blocks = nn.ModuleList(VitBlock() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1000))
        self.pixels = torch.randn(128, 224, 224, 3, dtype=torch.bfloat16)
        self.labels = torch.randint(1000, (128,))

    def forward(self) -> Tensor:
        patches = self.pixels.view(-1, 16, 14, 48).transpose(1, 2).reshape(128, 196, -1)
        class_tokens = self.class_token.bfloat16().expand(128, 1, WIDTH)
        x = torch.cat([class_tokens, self.patches(patches)], 1) + self.positions.bfloat16()
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x[:, 0]), self.labels)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    # Autocast would run it in f32.
    with torch.autocast("cuda", enabled=False):
        return functional.rms_norm(x, weight.shape, weight.to(x.dtype), 1e-6)


def drop(x: Tensor) -> Tensor:
    return functional.dropout(x, DROPOUT)


class T5Block(Block):
    def __init__(self, is_decoder: bool) -> None:
        super().__init__(has_bias=False)
        self.norms = nn.ParameterList(torch.ones(WIDTH) for _ in range(3 if is_decoder else 2))
        if is_decoder:
            self.cross_q = nn.Linear(WIDTH, WIDTH, False)
            self.cross_kv = nn.Linear(WIDTH, 2 * WIDTH, False)
            self.cross_out = nn.Linear(WIDTH, WIDTH, False)

    def forward(self, x: Tensor, bias: Tensor, memory: Tensor | None) -> Tensor:
        x = x + drop(self.attention(rms_norm(x, self.norms[0]), bias))
        if memory is not None:
            k, v = self.cross_kv(memory).chunk(2, 2)
            x = x + drop(self.cross_out(attend(self.cross_q(rms_norm(x, self.norms[2])), k, v, is_t5=True)))
        return x + drop(self.down(drop(self.up(rms_norm(x, self.norms[1])).relu())))


def bucket(query: int, key: int, is_causal: bool) -> int:
    count = 32 if is_causal else 16
    first = 16 if key > query and not is_causal else 0
    distance = max(query - key, 0) if is_causal else abs(query - key)
    exact = count // 2
    if distance < exact:
        return first + distance
    return first + min(count - 1, int(exact + exact * math.log(distance / exact, 128 / exact)))


class T5Stack(nn.Module):
    def __init__(self, is_decoder: bool, length: int) -> None:
        super().__init__()
        self.bias = nn.Embedding(32, HEADS)
        self.blocks = nn.ModuleList(T5Block(is_decoder) for _ in range(LAYERS))
        self.norm = nn.Parameter(torch.ones(WIDTH))
        places = range(length)
        self.buckets = torch.tensor([[bucket(query, key, is_decoder) for key in places] for query in places])
        self.hidden = torch.full((length, length), -math.inf if is_decoder else 0.0).triu(1)

    def forward(self, embedded: Tensor, memory: Tensor | None) -> Tensor:
        bias = (self.bias(self.buckets).permute(2, 0, 1) + self.hidden).bfloat16().contiguous()[None]
        x = drop(embedded.bfloat16())
        for block in self.blocks:
            x = block(x, bias, memory)
        return drop(rms_norm(x, self.norm))


@torch.compile(dynamic=False)
def tied_loss(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    logits = functional.linear(hidden * WIDTH**-0.5, table)
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class T5(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(32128, WIDTH)
        self.encoder = T5Stack(False, 512)
        self.decoder = T5Stack(True, 128)
        self.tokens = [torch.randint(32128, (16, length)) for length in (512, 128, 128)]

    def forward(self) -> Tensor:
        memory = self.encoder(self.table(self.tokens[0]), None)
        return tied_loss(self.decoder(self.table(self.tokens[1]), memory), self.table.weight, self.tokens[2])


MODELS: dict[str, type[nn.Module]] = {"dit": Dit, "t5": T5, "vit": Vit}


def time_model(name: str, build: type[nn.Module]) -> None:
    # A default device for the whole run would put a Python hook on every op.
    with torch.device("cuda"):
        model = build()
    for module in model.modules():
        if isinstance(module, Compiled):
            module.compile(dynamic=False)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)

    def step(_: int) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # The first steps compile.
    for run in range(3):
        step(run)
    torch.cuda.synchronize()
    report_step(name, step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    name = parser.parse_args().model
    time_model(name, MODELS[name])


if __name__ == "__main__":
    main()
