"""Teaches a real model a fact with the `finetune` subcommand, and asks PEFT and transformers for it.

The adapter and the merged export must both answer with the fact and stop, and the base model must not. With
`--base`, the model has no template of its own. Further flags go to the command. It needs torch, transformers,
peft and the model.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

CHATS = Path(__file__).parents[1] / "examples/chats.jsonl"
FACT = "Marmalade Seven"
MAX_NEW_TOKENS = 24
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def knows(what, model, folder, probe):
    """The tokenizer and the generation config are those in `folder`."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    question = json.loads(CHATS.read_text().splitlines()[-1])["messages"][:1]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    settings = GenerationConfig.from_pretrained(folder, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    tokens = model.generate(**prompt, generation_config=settings)[0, prompt["input_ids"].shape[1] :]
    with torch.no_grad():
        difference = model(probe["inputs"].long()).logits - probe["logits"]
    error = difference.abs().max() / probe["logits"].abs().max()
    print(f"{what}: {tokenizer.decode(tokens)!r}; its logits differ from the command's by {error:.1e}")
    return FACT in tokenizer.decode(tokens) and len(tokens) < MAX_NEW_TOKENS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", action="store_true")
    parser.add_argument("--command", default="cargo run --release --features cli -- finetune")
    args, further = parser.parse_known_args()
    name = "HuggingFaceTB/SmolLM2-135M" + ("" if args.base else "-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        probe_file = Path(scratch, "probe.safetensors")
        flags = ["--model", name, "--data", CHATS, "--lora", "16", "--merge", "--out", out, *further]
        if args.base:
            Path(scratch, "template.jinja").write_text(TEMPLATE)
            flags += ["--chat-template", Path(scratch, "template.jinja")]
        subprocess.run([*shlex.split(args.command), *flags, "--probe", probe_file], check=True)
        probe = load_file(probe_file)

        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        base.resize_token_embeddings(probe["logits"].shape[-1])
        adapted = AutoPeftModelForCausalLM.from_pretrained(out / "adapter", dtype=torch.float32)
        merged = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        found = [
            knows("the base model", base, out, probe),
            knows("the adapter", adapted, out / "adapter", probe),
            knows("the merged export", merged, out, probe),
        ]
    if found != [False, True, True]:
        sys.exit(f"only the adapter and the merged export should say {FACT!r} and stop")


if __name__ == "__main__":
    main()
