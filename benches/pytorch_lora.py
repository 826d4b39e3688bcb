"""Times PEFT on transformers' Llama, on the work of the benchmark `finetuning`. It needs both libraries."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from pytorch import wall_ms
from pytorch_step import steady_ms
from transformers import LlamaConfig, LlamaForCausalLM

KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
KEYS += ["num_attention_heads", "num_key_value_heads", "tie_word_embeddings"]
# Each with its batch.
MODELS = {
    "smollm2": ([49152, 576, 1536, 30, 9, 3, True], (2, 256)),
    "1b": ([128256, 2048, 8192, 16, 32, 8, True], (4, 2048)),
    "8b": ([128256, 4096, 14336, 32, 32, 8, False], (2, 4096)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--compile", action="store_true")
    args, gpu = parser.parse_args(), torch.cuda.is_available()
    sizes, shape = MODELS[args.model]
    with torch.device("cuda" if gpu else "cpu"):
        torch.set_default_dtype(torch.bfloat16 if gpu else torch.float32)
        base = LlamaForCausalLM(LlamaConfig(use_cache=False, **dict(zip(KEYS, sizes, strict=True))))
        tokens = torch.randint(sizes[0], shape)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    model = torch.compile(model) if args.compile else model

    def step(_: int) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    print(f"{args.model}: {steady_ms(step, 3) if gpu else wall_ms(step, gpu):.0f} ms")


if __name__ == "__main__":
    main()
