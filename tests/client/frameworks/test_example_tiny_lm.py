import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "tiny_lm.py"
# Knowing only how common each byte is gives about 3.1, so less shows that context is used.
LOSS_TO_BEAT = 2.5


def test_model_learns_from_served_windows(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    output = subprocess.check_output([sys.executable, EXAMPLE, "--steps=50"], text=True)
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)$", output, re.MULTILINE)]
    assert losses[0] > 5
    assert losses[-1] < LOSS_TO_BEAT
