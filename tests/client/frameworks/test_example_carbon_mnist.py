import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "carbon_mnist.py"


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_model_learns_the_digits_of_pycarbons_own_file(samples, monkeypatch, framework):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    folder = samples / "carbon" / "public_pycarbon_mnist"
    command = [sys.executable, EXAMPLE, folder, f"--framework={framework}", "--epochs=1"]
    output = subprocess.check_output(command, text=True)
    assert float(re.search(r"test accuracy (\S+)% on 1,000 rows", output)[1]) > 80
