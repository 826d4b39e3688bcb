"""Times TRL on the GRPO step of `cargo bench --bench language`, with its default sampler.

It takes the folder qwen3-0.6b that `inputs.py` has written. A step is timed from one call of the reward to the next.
"""

import argparse
import itertools
import random
import tempfile
import time

import datasets
import peft
import torch
import trl

PROMPTS = 8
GROUP_SIZE = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    times = []

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        times.append(time.perf_counter())
        return [float(tokens[0] % 2) for tokens in completion_ids]

    # The tokenizer has a token for each byte.
    prompts = ["".join(random.choices("abcdefgh", k=128)) for _ in range(PROMPTS * args.steps)]
    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            out,
            max_steps=args.steps,
            per_device_train_batch_size=GROUP_SIZE,
            gradient_accumulation_steps=PROMPTS,
            num_generations=GROUP_SIZE,
            max_completion_length=512,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.bfloat16},
            save_strategy="no",
            report_to=[],
        )
        trl.GRPOTrainer(
            args.folder,
            reward,
            config,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        ).train()
    fastest = min(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"GRPO step: {1e3 * fastest:.0f} ms")


if __name__ == "__main__":
    main()
