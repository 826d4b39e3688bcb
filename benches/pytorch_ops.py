"""Times PyTorch on the work of `cargo bench --bench ops`: its kernels on a GPU, and wall time on a CPU."""

from collections.abc import Callable

import torch
from pytorch import kernel_ms, random, wall_ms
from torch.nn import functional

WIDTH = 1024
PICKS = 64


def operations(rows: int, dtype: torch.dtype) -> dict[str, Callable[[int], object]]:
    x = random(rows, WIDTH, dtype=dtype)
    columns = torch.randint(WIDTH, (rows, PICKS))
    picked = random(rows, PICKS, dtype=dtype)
    row_indexes = torch.randint(rows, (rows,))
    samples = x.view(-1, 256, WIDTH)
    gate = random(rows // 256, 1, WIDTH, dtype=dtype)
    transposed = random(WIDTH, rows, dtype=dtype).t()
    narrow = x[:, :1001].contiguous()
    return {
        "gather": lambda _: x.gather(1, columns),
        "scatter": lambda _: x.scatter(1, columns, picked),
        "scatter_add": lambda _: x.scatter_add(1, columns, picked),
        "index_add": lambda _: x.index_add(0, row_indexes, x),
        "topk": lambda _: x.topk(8, 1),
        "max": lambda _: x.amax(1),
        "log_sum_exp": lambda _: x.logsumexp(1),
        "log_softmax": lambda _: x.log_softmax(1),
        "cumsum": lambda _: x.cumsum(1),
        "var": lambda _: x.var(1),
        "clamp": lambda _: x.clamp(-0.5, 0.5),
        "pad": lambda _: functional.pad(x, (3, 5)),
        "softplus": lambda _: functional.softplus(x),
        "normalize": lambda _: functional.normalize(x, dim=1),
        "mul by sample": lambda _: samples * gate,
        "sum by sample": lambda _: samples.sum(1),
        "mul transposed": lambda _: x * transposed,
        "mul odd rows": lambda _: narrow * narrow[0],
        "normal": lambda _: torch.randn_like(x),
    }


def main() -> None:
    is_gpu = torch.cuda.is_available()
    for dtype_name, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
        with torch.device("cuda" if is_gpu else "cpu"):
            all_work = operations(32768 if is_gpu else 2048, dtype)
        for name, work in all_work.items():
            work(0)
            ms = kernel_ms(work, 8) if is_gpu else wall_ms(work, False)
            print(f"{name + ', ' + dtype_name:<24} {ms:>12.3f}", flush=True)


if __name__ == "__main__":
    main()
