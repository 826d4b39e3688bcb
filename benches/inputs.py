"""Writes the inputs of the benchmarks that go through the command or through a peer.

A model has random weights, a published model's shape, and a tokenizer of bytes.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

SIZE_KEYS = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
]

# Each shape's model type, its sizes, and any further settings.
SHAPES: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "llama-1b": ("llama", [2048, 8192, 16, 32, 8, 64, 128256], {}),
    "qwen3-0.6b": ("qwen3", [1024, 3072, 28, 16, 8, 128, 151936], {}),
    "gemma3-1b": ("gemma3_text", [1152, 6912, 26, 4, 1, 256, 262144], {"sliding_window": 512}),
    "llama-8b": ("llama", [4096, 14336, 32, 32, 8, 128, 128256], {"tie_word_embeddings": False}),
    "qwen3-moe-4-blocks": (
        "qwen3_moe",
        [2048, 6144, 4, 32, 4, 128, 151936],
        {"moe_intermediate_size": 768, "norm_topk_prob": True, "tie_word_embeddings": False},
    ),
    "qwen3.5-0.8b": ("qwen3_5_text", [1024, 3584, 24, 8, 2, 256, 248320], {"linear_num_value_heads": 16}),
    "gemma4-e2b": (
        "gemma4_text",
        [1536, 6144, 35, 8, 1, 256, 262144],
        {
            "layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"]),
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    ),
}

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def write_model(shape: str, folder: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({sign: index for index, sign in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(["<s>", "</s>", "<pad>"])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=TEMPLATE, **special
    )
    tokenizer.save_pretrained(folder)

    model_type, sizes, further = SHAPES[shape]
    settings: dict[str, Any] = {"tie_word_embeddings": True, "max_position_embeddings": 131072}
    settings |= dict(zip(SIZE_KEYS, sizes, strict=True))
    settings |= {f"{name}_id": bytewise.token_to_id(token) for name, token in special.items()}
    config = transformers.AutoConfig.for_model(model_type, **settings | further)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def write_chats(path: Path) -> None:
    """2,000 chats of about 100 to 400 tokens, so that a row of 512 holds a few."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(2000):
            messages = []
            for role in ["user", "assistant"]:
                content = "".join(rng.choices("abcdefgh ", k=rng.randint(40, 190)))
                messages.append({"role": role, "content": content})
            print(json.dumps({"messages": messages}), file=file)


def write_images(folder: Path) -> None:
    """JPEGs of 500×375 pixels and about 110 kB, which is ImageNet's usual size. Most are links to 100 files."""
    rng = np.random.default_rng(0)
    for label in range(100):
        coarse = Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize((500, 375))
        pixels = np.asarray(coarse) + rng.normal(0, 16, (375, 500, 1))
        original = folder / "val" / str(label) / "0.jpg"
        original.parent.mkdir(parents=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(original, quality=92)
        (folder / "train" / str(label)).mkdir(parents=True)
        for index in range(640):
            (folder / "train" / str(label) / f"{index}.jpg").hardlink_to(original)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("inputs", nargs="+", choices=[*SHAPES, "chats.jsonl", "images"])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.inputs:
        if name == "chats.jsonl":
            write_chats(args.folder / name)
        elif name == "images":
            write_images(args.folder / name)
        else:
            write_model(name, args.folder / name)


if __name__ == "__main__":
    main()
