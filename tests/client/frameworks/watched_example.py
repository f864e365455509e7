"""Runs an example, and writes down what its model's first layer is trained on.

Usage: watched_example.py FOLDER STEPS EXAMPLE ARGUMENTS... Rank 0 gets SIGKILL once it has begun
that many steps, which with 0 is never.
"""

import gc
import os
import runpy
import signal
import sys
from pathlib import Path


def main():
    gc.disable()  # collecting is a good part of the time that the frameworks take to import
    import torch

    folder, steps, *sys.argv = sys.argv[1:]
    rank, first, seen = int(os.environ.get("RANK", 0)), [], []

    def watch(module, inputs):
        if not first and isinstance(module, torch.nn.Embedding | torch.nn.Conv2d):
            first.append(module)
        if module in first and module.training:
            seen.append(None)
            torch.save(inputs[0].clone(), Path(folder, f"{len(seen):05}-{rank}.pt"))
            if rank == 0 and len(seen) == int(steps):
                os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(watch)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
