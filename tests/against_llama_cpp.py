"""Runs the GGUF files of the `finetune` subcommand in llama.cpp.

For a small random model of each family, llama.cpp must give the tokens and the logits that transformers gives
for the same run's export. Then a real model is taught a fact, and must answer with it and stop in each type.
It needs torch, transformers, sentencepiece, protobuf, and llama.cpp's programs on the path.
"""

import argparse
import contextlib
import json
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[1]
CHATS = ROOT / "examples/chats.jsonl"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "Marmalade Seven"
TEXT = "The weights weren't rounded in 2026: 1234567 of them,\n\n  or é 😀 camelCase/path"
# The error in the log-probabilities, relative to their spread. llama.cpp keeps keys and values in f16.
TOLERANCES = {"f32": 0.01, "bf16": 0.03, "f16": 0.01}
# A quantized file's error, as a multiple of that of llama.cpp's own quantizer on the same weights.
QUANTIZED_TOLERANCE = 1.5

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama3": WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen": WORDS.replace("DIGITS", r"\p{N}"),
    "tekken": rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 24}
# Each case has a model type, a tokenizer and further settings.
CASES = {
    "llama2": ("llama", "LlamaTokenizer", {"rope_scaling": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama3", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", "tekken", {"sliding_window": 128}),
    "qwen2": ("qwen2", "qwen", {"rope_scaling": {"rope_type": "yarn", **SCALED}}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 128}),
    "gemma2": (
        "gemma2",
        "GemmaTokenizer",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        "GemmaTokenizer",
        GEMMA | {"sliding_window_pattern": 3, "rope_scaling": LINEAR, "rope_local_base_freq": 50.0},
    ),
    "gpt2": ("gpt2", "gpt2", {"n_embd": 256, "n_head": 4, "n_layer": 2, "n_positions": 256}),
}


def save_tokenizer(kind, folder):
    """SentencePiece's kinds have the suite's small vocabulary, and the others GPT-2's."""
    if kind.endswith("Tokenizer"):
        shutil.copy(ROOT / "tests/fixtures/tokenizers/tokenizer.model", folder)
        config = {"tokenizer_class": kind, "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
        config |= {"mask_token": None, "add_bos_token": True}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    else:
        inner = Tokenizer.from_str(
            AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer.to_str()
        )
        if kind in PATTERNS:
            split = pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            inner.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_random_model(case, folder):
    model_type, tokenizer_kind, settings = CASES[case]
    folder.mkdir()
    tokenizer = save_tokenizer(tokenizer_kind, folder)
    sizes = {} if model_type == "gpt2" else SIZES
    # Real models have a few rows more than their tokenizers have tokens.
    tokens = {"vocab_size": len(tokenizer) + 7, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(sizes | tokens | settings)))
    # With transformers' own start, attention would be uniform, and a wrong rope would not show.
    for weight in model.parameters():
        weight.data = weight.data + torch.randn_like(weight) * (0.06 if weight.dim() == 2 else 0.2)
    model.save_pretrained(folder)


@contextlib.contextmanager
def served(gguf):
    """Yields a function that posts to a llama-server of the file, on this machine's loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["-m", gguf, "--host", "127.0.0.1", "--port", str(port), "-c", "256", "-np", "1", "--no-warmup"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        return json.load(opener.open(request))

    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(["llama-server", *flags], stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with contextlib.suppress(urllib.error.URLError):
                    post("tokenize", content="a")
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(f"llama.cpp does not load {gguf}:\n{log.read()[-3000:]}")
            yield post
        finally:
            server.kill()
            server.wait()


def errors_of(gguf, out):
    """Returns whether the tokens are those of the export in `out`, and the root mean square error."""
    tokens = AutoTokenizer.from_pretrained(out)(TEXT).input_ids
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(1)
    differences = []
    with served(gguf) as post:
        has_same_tokens = post("tokenize", content=TEXT, add_special=True)["tokens"] == tokens
        # The bias makes it choose a whole character, without which the server reports nothing.
        bias = [[post("tokenize", content="the")["tokens"][-1], 100.0]]
        for length in range(2, len(tokens), 3):
            reply = post("completion", prompt=tokens[:length], n_predict=1, n_probs=50, logit_bias=bias)
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                differences.append(entry["logprob"] - expected[length - 1, entry["id"]])
    return has_same_tokens, float(torch.stack(differences).square().mean().sqrt() / expected.std(1).mean())


def agrees(name, kind, scratch):
    """Whether llama.cpp agrees with transformers on the export of this `kind`. That in f32 comes first."""
    out = scratch / kind
    has_same_tokens, error = errors_of(out / "model.gguf", out)
    line = (
        f"{name} in {kind}: {'the same' if has_same_tokens else 'OTHER'} tokens; logits differ by {error:.1e}"
    )
    tolerance = TOLERANCES.get(kind)
    if tolerance is None:
        theirs = out / "theirs.gguf"
        subprocess.run(
            ["llama-quantize", scratch / "f32/model.gguf", theirs, kind], check=True, capture_output=True
        )
        _, their_error = errors_of(theirs, out)
        line += f", and after llama-quantize by {their_error:.1e}"
        tolerance = QUANTIZED_TOLERANCE * their_error
    print(line)
    return has_same_tokens and error <= tolerance


def answers(gguf):
    question = json.loads(CHATS.read_text().splitlines()[-1])["messages"][:1]
    with served(gguf) as post:
        choice = post("v1/chat/completions", messages=question, temperature=0, max_tokens=40)["choices"][0]
    print(f"  it answers {choice['message']['content']!r}, and ends by {choice['finish_reason']}")
    return FACT in choice["message"]["content"] and choice["finish_reason"] == "stop"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "real"])
    parser.add_argument("--command", default="cargo run --release --features cli -- finetune")
    args = parser.parse_args()
    failed = []
    for case in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            if case == "real":
                # Each run after the first resumes at its end, and only exports.
                flags = ["--model", REAL_MODEL, "--data", CHATS, "--lora", "16", "--checkpoint", source]
                kinds = ["f32", "bf16", "f16", "q8_0", "q4_k_m"]
            else:
                save_random_model(case, source)
                flags = ["--model", source, "--lora", "4", "--steps", "1", "--eval-fraction", "0"]
                kinds = ["f32", "q4_k_m"]
            for kind in kinds:
                out = Path(scratch, kind)
                outputs = ["--out", out, "--merge", "--out-dtype", "f32", "--gguf", kind]
                subprocess.run(
                    [*shlex.split(args.command), *flags, *outputs], check=True, stdout=subprocess.DEVNULL
                )
                is_right = agrees(case, kind, Path(scratch))
                if not is_right or (case == "real" and not answers(out / "model.gguf")):
                    failed.append(f"{case} in {kind}")
    if failed:
        sys.exit(f"llama.cpp disagrees on {failed}")


if __name__ == "__main__":
    main()
