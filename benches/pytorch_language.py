"""Times transformers 5 and PEFT on the CPU's rows of `cargo bench --bench language`, in f32."""

import statistics
import time
from collections.abc import Callable

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

RUNS = 3


def report(name: str, work: Callable[[], object]) -> None:
    """The first run is a warm-up."""
    samples = []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        work()
        samples.append((time.perf_counter() - start) * 1e3)
    print(f"{name:<64} {statistics.median(samples[1:]):>10.2f}", flush=True)


def variable(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).requires_grad_()


def experts(implementation: str, is_even: bool) -> None:
    config = Qwen3MoeConfig(hidden_size=512, moe_intermediate_size=256, num_experts=32)
    config._experts_implementation = implementation
    layer = Qwen3MoeExperts(config)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    xs = variable(2048, 512)
    logits = variable(2048, 32)
    if not is_even:
        logits.data[:1024, :4] = 9

    def work() -> None:
        layer.zero_grad()
        scores, picks = logits.softmax(-1).topk(4)
        layer(xs, picks, scores / scores.sum(-1, keepdim=True)).sum().backward()

    report(f"experts, {implementation}, {'even' if is_even else 'uneven'}", work)


def delta_rule() -> None:
    q = variable(1, 1024, 16, 128, scale=0.08)
    k = variable(1, 1024, 16, 128, scale=0.08)
    v = variable(1, 1024, 32, 128)
    log_decay = torch.full((1, 1024, 32), -0.1, requires_grad=True)
    beta = torch.full((1, 1024, 32), 0.5, requires_grad=True)

    def work() -> None:
        wide_q = q.repeat_interleave(2, dim=2)
        wide_k = k.repeat_interleave(2, dim=2)
        mixed, _ = torch_chunk_gated_delta_rule(wide_q, wide_k, v, log_decay, beta)
        mixed.sum().backward()

    report("gated delta rule", work)


def log_probs() -> None:
    hidden = variable(1024, 576)
    weight = variable(49152, 576, scale=0.02)
    targets = torch.randint(49152, (1024,))

    def work() -> None:
        weight.grad = None
        torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none").sum().backward()

    report("log-probabilities, through whole logits", work)


def sampling() -> None:
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=16, target_modules="all-linear")).eval()
    prompts = torch.randint(49152, (16, 32))
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 32, "eos_token_id": None, "pad_token_id": 0}
    report("sampling", lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings))


if __name__ == "__main__":
    for implementation in ["eager", "grouped_mm"]:
        experts(implementation, is_even=True)
        experts(implementation, is_even=False)
    delta_rule()
    log_probs()
    sampling()
