"""A user's task whose steps sleep, so that two cores can stand for many nodes. Pods import this file alone.

It follows the orders in the folder DRILL_ORDERS, each of which is a file:

- `hurry`: steps no longer sleep.
- `fill-disk`: each process writes 30 MiB to the pod's disk.
- `hold`: no process gets past its loading.
- `trap-<place>`: the first process to come to that place removes the file, writes its node to `sprung`, and hangs.
- `crash-node-<n>`, `crash-step-<n>`, `hang-node-<n>`, `refuse-node-<n>`: that node, or whoever has the first
  micro-batch of that step, raises or hangs.
- `crash-validation`: the first rank raises in every validation.
- `deaf-node-<n>`: that node's workers cannot connect to any group.
- `gpu-error-node-<n>`: that node raises what torch does for a broken GPU.
- `cut-off-update`: once, the second process of a pod loses its group between a step's reduction and its update.
- `share-uploads`: the pods share the upload of a checkpoint, however small it is.
- `steady`: the last steps sleep no longer than the others.
- `dawdle`: holds the seconds that the next step and the next validation take.
"""

import math
import os
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn

from train_entry import InputError, Section, Splits, Task
from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.strategy import Sharded
from train_entry.errors import PeerLost
from train_entry.runs.weights import shares
from train_entry.storage import Location

# A worker bears the rank that follows from its node until it joins a group.
NODE = str(int(os.environ.get("RANK", 0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
_ORDERS = Location(os.environ["DRILL_ORDERS"]) if "DRILL_ORDERS" in os.environ else None
_BALLAST_SIGN = 1000


_known_orders = []


def _orders():
    return _known_orders


def _keep_reading_orders():
    """In a thread, so that the steps go on while the store is down."""
    while "hurry" not in _known_orders:
        time.sleep(0.25)
        _known_orders[:] = _ORDERS.names()


def _pass(place):
    if f"trap-{place}" in _orders():
        (_ORDERS / f"trap-{place}").remove()
        (_ORDERS / "sprung").write(NODE)
        time.sleep(3600)


def _set_traps():
    write_chunks, send, finish_backward = Location.write_chunks, Ranks.send, Sharded.finish_backward
    has_cut_off = []

    def trapped_write(self, chunks):
        if self.url.endswith("/model/model.safetensors"):
            _pass("model")
        if self.url.endswith(".manifest.json"):
            _pass("checkpoint")
        if ".share-" in self.name:
            _pass(f"share-of-node-{NODE}")
        write_chunks(self, chunks)

    def trapped_send(self, tensor, receiver):
        send(self, tensor, receiver)
        if tensor.shape == (_BALLAST_SIGN,) and tensor.is_floating_point():
            _pass("source")  # between two tensors of the state

    def trapped_finish(self):
        reduced = finish_backward(self)
        if "cut-off-update" in _orders() and NODE == "0" and self.shards.rank == 1 and not has_cut_off:
            has_cut_off.append(True)
            (_ORDERS / "cut-off-update").remove()
            raise PeerLost("the last collective of a step failed on this process alone")
        return reduced

    Location.write_chunks, Ranks.send, Sharded.finish_backward = trapped_write, trapped_send, trapped_finish


def _fail_to_connect(*_):
    raise PeerLost("no route to the others")


class _Model(nn.Module):
    def __init__(self, ballast):
        super().__init__()
        self.sign = nn.Parameter(torch.zeros(_BALLAST_SIGN))
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
        self.ballast = nn.Parameter(torch.ones(ballast), requires_grad=False)

    def forward(self, points):
        return self.layers(points)[:, 0] + self.sign.mean()


class Drilled(Task):
    class Model(Section):
        ballast_mb: int = 0
        """Frozen weights, which a newcomer must copy and no step touches."""

    def splits(self):
        points = torch.rand(288, 2, generator=torch.Generator().manual_seed(0))
        return Splits(list(points[:240]), list(points[240:]))

    def build_model(self):
        if _ORDERS:
            _set_traps()
            _known_orders[:] = _ORDERS.names()
            threading.Thread(target=_keep_reading_orders, daemon=True).start()
            if "share-uploads" in _orders():
                shares.MIN_SHARE_BYTES = 1
            if "fill-disk" in _orders():
                Path(tempfile.gettempdir(), "ballast").write_bytes(os.urandom(30 << 20))
            while "hold" in _orders():
                time.sleep(0.25)
            if f"deaf-node-{NODE}" in _orders():
                process_group.connect = _fail_to_connect
            if f"refuse-node-{NODE}" in _orders():
                raise InputError(f"node {NODE} has no such device")
        self.step, self.is_hurried, self.has_dawdled = None, not _ORDERS, set()
        return _Model(self.model_keys.ballast_mb * 250_000)

    def loss_weights(self, done):
        if done and not self.is_hurried:
            self.step, self.orders = round(done * self.experiment.train.max_steps) + 1, _orders()
            self.is_hurried = "hurry" in self.orders
            # The last steps are slower, so that the run outlasts its faults on a slow machine too.
            slowness = 4 if done > 0.7 and "steady" not in self.orders else 1
            time.sleep(slowness * float(os.environ.get("DRILL_STEP_SECONDS", 0.2)))
        return {"loss": 1.0}

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        if _ORDERS and not model.training and self.context.ranks.is_main and (_ORDERS / "crash-validation").exists():
            raise RuntimeError("no luck")
        if self.step and not self.is_hurried:
            is_first = self.context.ranks.is_main
            if f"crash-node-{NODE}" in self.orders or (is_first and f"crash-step-{self.step}" in self.orders):
                raise RuntimeError("no luck")
            if f"gpu-error-node-{NODE}" in self.orders:
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            if f"hang-node-{NODE}" in self.orders:
                (_ORDERS / f"hang-node-{NODE}").remove()
                time.sleep(3600)
            if is_first and "dawdle" in self.orders and model.training not in self.has_dawdled:
                self.has_dawdled.add(model.training)
                time.sleep(float((_ORDERS / "dawdle").read()))
            if is_first and not model.training:
                _pass("validation")
        return model(batch)

    def losses(self, output, batch):
        return {"loss": (output - batch.prod(1)).square().sum()}

    def statistics(self, model, output, batch):
        return {"age": model.layers[1].num_batches_tracked * len(batch)}

    def scores(self, statistics, losses):
        """A correlation can be undefined. The age only grows, so by its minimum the first model stays the best."""
        return {"undefined": math.nan, "age": statistics["age"]}


def drill_experiment(steps=600):
    """Batch normalisation, dropout and clipping are on, and most validations find a new best model."""
    return {
        "task": "drill_task:Drilled",
        "train": {"max_steps": steps, "batch_size": 48, "micro_batches": 8, "exact": True, "clip_norm": 1.0},
        "optimizer": {"type": "adamw", "lr": 3e-4},
        "validation": {"every_steps": 10, "batch_size": 12},
        "checkpoint": {"every_steps": 25},
        "logging": {"every_steps": 1},
    }
