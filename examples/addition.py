#!/usr/bin/env python3
"""A task for `candle-apex grpo`. With the argument `prompts`, it prints the data. With none, it is the reward."""

import json
import re
import sys


def print_prompts() -> None:
    for first in range(20):
        for second in range(20):
            messages = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"What is {first} + {second}?"},
            ]
            print(json.dumps({"prompt": messages, "sum": first + second}))


def print_rewards() -> None:
    """An answer gets 1 if its last number is the sum, and otherwise 0."""
    for line in sys.stdin:
        sample = json.loads(line)
        numbers = re.findall(r"[0-9]+", sample["completion"])
        print(int(numbers[-1:] == [str(sample["sum"])]), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["prompts"]:
        print_prompts()
    else:
        print_rewards()
