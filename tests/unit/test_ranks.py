import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from sftlib.distributed.parallel_layout import agree_on_attempt


def test_each_attempt_gets_a_name_of_its_own_whichever_rank_is_first(tmp_path):
    def join(rank, late):
        time.sleep(0.2 * (rank == late))
        return agree_on_attempt(dist.FileStore(str(tmp_path / "store"), -1), rank, 3, timedelta(seconds=60))

    with ThreadPoolExecutor(3) as pool:
        attempts = [set(pool.map(join, range(3), [late] * 3)) for late in (0, 1, 2, 0)]
    assert all(len(names) == 1 for names in attempts) and len(set.union(*attempts)) == 4
