"""Runs a trainer example, logging what each rank is given, and kills it after SPY_KILL_AFTER training batches."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import tarred_datasets as td

original, delivered = td.Loader.__iter__, 0


def spied(loader):
    global delivered
    plan, training = loader.plan(), loader._setup.shuffle
    for step, batch in enumerate(original(loader)):
        delivered += training
        if delivered > int(os.environ.get("SPY_KILL_AFTER", 10**9)):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(Path(os.environ["SPY_LOG"], f"{os.environ.get('RANK', 0)}.jsonl"), "a") as log:
            print(json.dumps([training, plan.epoch, plan.file_ids(step)]), file=log)
        yield batch


td.Loader.__iter__ = spied
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
