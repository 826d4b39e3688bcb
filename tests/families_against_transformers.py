"""Tunes each tiny model of `fixtures/families` with the command, and loads what it exports in Python.

transformers must give the command's logits from a full export and from a merged one, and PEFT must from the
adapter. A reward model must give the command's validation margin there. It needs torch, transformers and peft.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    logging,
)

FAMILIES = Path(__file__).parent / "fixtures/families"
BOUND = 1e-4
PAIR = {"prompt": "t4 t9", "chosen": " t7 t12 t5", "rejected": " t11"}
FLAGS = "--context 8 --steps 3 --lr 0.01 --batch-size 2 --out-dtype f32"
OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}


def prepare(family, folder):
    """Copies the model, with a tokenizer of its 20 tokens. Each row of text fills the context."""
    source = folder / "source"
    shutil.copytree(family, source, ignore=shutil.ignore_patterns("adapter", "greedy.*", "results.*"))
    vocabulary = {("END" if token == 2 else f"t{token}"): token for token in range(20)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="END", pad_token="END").save_pretrained(source)
    texts = [" ".join(f"t{3 + (start + 5 * step) % 17}" for step in range(7)) for start in range(6)]
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "pairs.jsonl").write_text(json.dumps(PAIR) + "\n")


def load(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **OPTIONS)
    if report["missing_keys"] or report["unexpected_keys"]:
        sys.exit(f"{folder} does not fit {type(model).__name__}: {report}")
    return model


def language_model_errors(run, folder):
    is_multimodal = hasattr(AutoConfig.from_pretrained(folder / "source"), "text_config")
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM

    def error(model):
        probe = load_file(folder / "probe")
        difference = model(input_ids=probe["inputs"].long(), use_cache=False).logits - probe["logits"]
        return (difference.abs().max() / probe["logits"].abs().max()).item()

    run("finetune --data texts.jsonl --probe probe --out full")
    errors = {"full": error(load(auto_class, folder / "full"))}
    run("finetune --data texts.jsonl --probe probe --out merged --lora 2 --merge")
    errors["merged"] = error(load(auto_class, folder / "merged"))
    # Without a GPU, transformers expands MXFP4 to bf16.
    base = load(auto_class, folder / "source").float()
    errors["adapter"] = error(PeftModel.from_pretrained(base, folder / "merged/adapter"))
    return errors


def reward_model_errors(run, folder):
    if type(AutoConfig.from_pretrained(folder / "source")) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return {}
    data = "--data pairs.jsonl --eval-data pairs.jsonl --eval-every 3 --metrics log"
    run(f"reward {data} --out scorer --lora 2 --merge")
    expected = json.loads((folder / "log").read_text().splitlines()[-1])["margin"]
    texts = [f"{PAIR['prompt']}{PAIR[answer]} END" for answer in ["chosen", "rejected"]]
    batch = PreTrainedTokenizerFast.from_pretrained(folder / "scorer")(
        texts, padding=True, return_tensors="pt"
    )

    def error(model):
        chosen, rejected = model(**batch, use_cache=False).logits.flatten().tolist()
        return abs(chosen - rejected - expected) / max(abs(chosen), abs(rejected))

    merged = load(AutoModelForSequenceClassification, folder / "scorer")
    if merged.config.architectures != [type(merged).__name__]:
        sys.exit(f"{folder} names {merged.config.architectures}, not {type(merged).__name__}")
    base = AutoModelForSequenceClassification.from_pretrained(folder / "source", num_labels=1, **OPTIONS)
    base.config.get_text_config().pad_token_id = 2
    adapted = PeftModel.from_pretrained(base.float(), folder / "scorer/adapter")
    return {"reward": error(merged), "reward adapter": error(adapted)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="candle-apex")
    parser.add_argument("families", nargs="*")
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    failed = []
    for family in args.families or sorted(path.name for path in FAMILIES.iterdir()):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)

            def run(line, folder=folder):
                words = shlex.split(f"{args.command} {line} --model source {FLAGS}")
                done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
                if done.returncode:
                    sys.exit(done.stderr)

            prepare(FAMILIES / family, folder)
            errors = language_model_errors(run, folder) | reward_model_errors(run, folder)
        print(family, ", ".join(f"{what} {error:.1e}" for what, error in errors.items()), flush=True)
        if not all(error < BOUND for error in errors.values()):
            failed.append(family)
    if failed:
        sys.exit(f"these differ by more than {BOUND}: {failed}")


if __name__ == "__main__":
    main()
