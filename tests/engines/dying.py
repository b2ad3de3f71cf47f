"""One of two ranks, of which one dies as it comes to repeat a collective. usage: dying.py DIRECTORY DEAD RANK"""

import os
import sys
from pathlib import Path

import torch.distributed as dist
from jobs import Watching, train
from model_parallel import split_speller

from gradwatch._torch.distributed import repeats

directory, dead, rank = Path(sys.argv[1]), *map(int, sys.argv[2:])
dist.init_process_group("gloo", f"file://{directory / 'store'}", rank=rank, world_size=2)
repeats.PATIENCE_SECONDS = 5.0
if rank == dead:
    repeats.Repeats.run = lambda *_: os._exit(9)
train(Watching(directory / "logs"), split_speller(None, ""), part=0)
