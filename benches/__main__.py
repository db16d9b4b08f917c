"""`python -m benches [NAME…]` runs the named benchmarks, or all that need no server or data set."""

import compileall
import subprocess
import sys

from benches.common import ROOT

DEFAULT = (
    "peers",
    "agent_overhead",
    "conversations",
    "run_size",
    "growth",
    "commands",
    "model_wait",
    "settle_cost",
    "gate_cost",
    "checking",
)

# Compile first, as an installation would, so that start-up times do not include compilation.
compileall.compile_dir(ROOT / "whip", quiet=1)
for name in sys.argv[1:] or DEFAULT:
    subprocess.run([sys.executable, "-m", f"benches.{name}"], cwd=ROOT, check=True)
