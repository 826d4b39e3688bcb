"""Times compiled PyTorch on the mixture of experts of `cargo bench --bench own_models`.

The experts are two grouped products on rows that are sorted on the device, so the host never waits.
"""

import torch
from pytorch_own import Compiled, rms_norm, time_model
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 32000
WIDTH = 1024
HEADS = 16
EXPERTS = 32
EXPERT_WIDTH = 512
PICKS = 4
LENGTH = 1024


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(Compiled):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ParameterList(torch.ones(WIDTH) for _ in range(2))
        self.qkv = weight(3 * WIDTH, WIDTH)
        self.out = weight(WIDTH, WIDTH)
        self.router = weight(EXPERTS, WIDTH)
        self.gate_up = weight(EXPERTS, 2 * EXPERT_WIDTH, WIDTH)
        self.down = weight(EXPERTS, WIDTH, EXPERT_WIDTH)

    def attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = functional.linear(x, self.qkv).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True
        )
        return functional.linear(mixed.transpose(1, 2).flatten(2), self.out)

    def mixture(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the result and the balancing loss."""
        scores = functional.linear(tokens, self.router).float().softmax(1)
        pick_weights, picked = scores.topk(PICKS)
        pick_weights = pick_weights / pick_weights.sum(1, keepdim=True)
        sorted_experts, pick_of_rows = picked.flatten().sort(stable=True)
        all_experts = torch.arange(EXPERTS, device=tokens.device)
        ends = torch.searchsorted(sorted_experts, all_experts, right=True).int()
        counts = ends - functional.pad(ends[:-1], (1, 0))
        balance_loss = EXPERTS * (scores.mean(0) * counts).sum() / len(tokens)

        rows = tokens.index_select(0, pick_of_rows // PICKS)
        gate, up = torch._grouped_mm(rows, self.gate_up.bfloat16().mT, ends).chunk(2, 1)
        results = torch._grouped_mm(functional.silu(gate) * up, self.down.bfloat16().mT, ends)
        by_pick = torch.empty_like(results).index_copy(0, pick_of_rows, results).view(-1, PICKS, WIDTH)
        return (by_pick * pick_weights.bfloat16()[..., None]).sum(1, dtype=torch.bfloat16), balance_loss

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.attention(rms_norm(x, self.norms[0]), cos, sin)
        branch, balance_loss = self.mixture(rms_norm(x, self.norms[1]).flatten(0, 1))
        return x + branch.view_as(x), balance_loss


@torch.compile(dynamic=False)
def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, head).flatten(0, 1), targets.flatten())


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.norm = nn.Parameter(torch.ones(WIDTH))
        self.head = weight(VOCABULARY, WIDTH)
        pairs = WIDTH // HEADS // 2
        angles = torch.outer(torch.arange(LENGTH), 1e-4 ** (torch.arange(pairs) / pairs))
        self.angles = [angles.cos().bfloat16(), angles.sin().bfloat16()]
        self.tokens, self.targets = torch.randint(VOCABULARY, (2, 8, LENGTH))

    def forward(self) -> Tensor:
        x = self.embedding(self.tokens).bfloat16()
        balance_losses = []
        for block in self.blocks:
            x, balance_loss = block(x, *self.angles)
            balance_losses.append(balance_loss)
        return head_loss(rms_norm(x, self.norm), self.head, self.targets) + 0.01 * sum(balance_losses)


if __name__ == "__main__":
    time_model("moe", Model)
