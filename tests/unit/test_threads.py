"""What torch's OpenMP library says of its own settings."""

import os
import re
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="torch has libgomp only there")
@pytest.mark.parametrize(
    ("own", "spins"), [({}, 4000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0), ({"GOMP_SPINCOUNT": "7"}, 7)]
)
def test_idle_threads_spin_briefly_unless_the_user_has_chosen(own, spins):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    load = "import sftlib, ctypes, importlib.util as u, pathlib; "
    load += "ctypes.CDLL(next(pathlib.Path(u.find_spec('torch').origin).parent.glob('lib/libgomp*')))"
    environment = inherited | own | {"OMP_DISPLAY_ENV": "verbose"}
    said = subprocess.run([sys.executable, "-c", load], env=environment, capture_output=True, text=True).stderr
    assert re.search(r"GOMP_SPINCOUNT = '(\d+)'", said)[1] == str(spins)
