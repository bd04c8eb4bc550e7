"""How torch's idle threads wait, which its OpenMP library reads only as it is loaded."""

import os
import sys

# Turns of a busy loop before a thread sleeps. With libgomp's 300,000, a thread whose partner has lost its core to
# another process keeps its own core from it. With none, every operator pays to wake its threads.
SPINS = 4000


def spin_briefly() -> None:
    """Unless the user has chosen, or torch is loaded already."""
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
