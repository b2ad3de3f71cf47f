"""Two ranks on simulated devices. Rank 1's is always busy, and has a NaN at step 3."""

import math
import os
import sys

import rig
import torch
import torch.distributed as dist


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.autograd.set_multithreading_enabled(False)  # a fork does not inherit autograd's threads
    job = rig.Job(before_update=lambda model: rig.SIMULATOR.enqueue(rank))
    with job.watched(every_n_steps=rig.ONLY_THE_FIRST) as watch:
        for step in range(8):
            x, y = rig.batch()
            job.step((x * (math.nan if (rank, step) == (1, 3) else 1), y))
    dist.destroy_process_group()
    nans = [(alert.step, alert.rank) for alert in watch.alerts if alert.kind == "nonfinite"]
    assert rank or min(nans) == (3, 1), watch.alerts


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=2, start_method="fork")
