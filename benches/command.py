"""Times the steps of a run of the command, by when their lines reach its metrics file.

Give the whole command, as in `python benches/command.py candle-apex train --steps 300`.
"""

import subprocess
import sys
import tempfile
import time

# The first steps also load kernels, choose algorithms and capture the step.
WARM_UP_STEPS = 20


def main() -> None:
    arrivals: list[float] = []
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as metrics:
        command = subprocess.Popen(
            [*sys.argv[1:], "--metrics", metrics.name], stdout=subprocess.PIPE, text=True
        )
        while command.poll() is None:
            steps = metrics.read().count(b'"grad_norm"')
            arrivals += [time.perf_counter()] * steps
            time.sleep(0.001)
    output, _ = command.communicate()
    if command.returncode != 0 or len(arrivals) <= WARM_UP_STEPS + 1:
        sys.exit(f"the command made {len(arrivals)} steps, and ended with the status {command.returncode}")
    steady = arrivals[WARM_UP_STEPS:]
    step_ms = 1e3 * (steady[-1] - steady[0]) / (len(steady) - 1)
    whole_run = [line for line in output.splitlines() if line.startswith("trained in")]
    print(f"{step_ms:.2f} ms a step after the first {WARM_UP_STEPS} of {len(arrivals)};", *whole_run)


if __name__ == "__main__":
    main()
