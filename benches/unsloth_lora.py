"""Times Unsloth on the work of the benchmark `finetuning`, with a model that `inputs.py` has written.

The adapters have rank 16 on all projections. A step has clipping and fused AdamW, and no recomputation.
"""

import argparse
from pathlib import Path

# Unsloth patches the other libraries, so it must be imported before them.
from unsloth import FastLanguageModel

# isort: split
import torch
from pytorch import Work
from pytorch_step import report_step

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DELTA_NET_PROJECTIONS = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]


def make_step(folder: Path, rows: int, length: int) -> Work:
    model, _ = FastLanguageModel.from_pretrained(
        str(folder),
        max_seq_length=length,
        dtype=torch.bfloat16,
        load_in_4bit=False,
        use_gradient_checkpointing=False,
    )
    has_delta_net = "linear_attention" in (getattr(model.config, "layer_types", None) or [])
    targets = PROJECTIONS + (DELTA_NET_PROJECTIONS if has_delta_net else [])
    model = FastLanguageModel.get_peft_model(
        model, r=16, lora_alpha=32, target_modules=targets, use_gradient_checkpointing=False
    )
    FastLanguageModel.for_training(model, use_gradient_checkpointing=False)
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    print(f"{sum(weight.numel() for weight in adapters) / 1e6:.1f}M weights are trained")
    optimizer = torch.optim.AdamW(adapters, 1e-4, fused=True)
    # The lowest tokens are left out, since the pad token is among them.
    tokens = torch.randint(1000, model.config.vocab_size, (rows, length), device="cuda")

    def step(_: int) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    # The first steps compile.
    for run in range(3):
        step(run)
    torch.cuda.synchronize()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    args = parser.parse_args()
    report_step(args.folder.name, make_step(args.folder, args.rows, args.length))


if __name__ == "__main__":
    main()
