"""Run every benchmark module, each in its own process."""

import subprocess
import sys
from pathlib import Path

# The other modules are the harness, and the servers and baselines that the benchmarks start.
NAMES = [path.stem for path in sorted(Path(__file__).parent.glob("[a-z]*.py")) if "print_heading(" in path.read_text()]
NAMES.remove("harness")

if failed_names := [name for name in NAMES if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]:
    sys.exit(f"These benchmarks failed: {', '.join(failed_names)}")
