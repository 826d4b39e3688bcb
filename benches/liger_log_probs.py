"""Times Liger's chunked log-probabilities on the GPU's row of `cargo bench --bench language`."""

import argparse

import torch
from liger_kernel.chunked_loss.fused_linear_ppo import _ChunkedSelectiveLogProbFunction
from pytorch_step import report_step

TOKENS = 8192
WIDTH = 4096
CLASSES = 131072


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chunks", type=int, nargs="*", default=[4096], help="classes at a time")
    # Its backward multiplies in f32, which reaches the tensor cores only as TF32.
    torch.set_float32_matmul_precision("high")
    with torch.device("cuda"):
        hidden = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
        weight = (0.02 * torch.randn(CLASSES, WIDTH, dtype=torch.bfloat16)).requires_grad_()
        targets = torch.randint(CLASSES, (TOKENS,))
        grad = torch.randn(TOKENS)
    for chunk in parser.parse_args().chunks:

        def both_passes(_: int, chunk: int = chunk) -> object:
            log_probs = _ChunkedSelectiveLogProbFunction.apply(hidden, weight, targets, None, 1.0, chunk)
            return torch.autograd.grad(log_probs, [hidden, weight], grad)

        both_passes(0)
        report_step(f"log-probabilities, {chunk} classes at a time", both_passes)


if __name__ == "__main__":
    main()
