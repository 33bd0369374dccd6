"""`Ranks` on the simulated GPU, over the stand-in for NCCL. Its groups are formed as a job's pods form them."""

import gc
import os
import threading
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.gpu import current_gpu, nccl
from tests.support.processes import on_ranks
from tests.support.training import outcome_of, stop_at, train
from train_entry import load_experiment
from train_entry.distributed import process_group
from train_entry.distributed.determinism import compute_settings, describe_platform
from train_entry.distributed.gradients import buffer
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.strategy import Replicated
from train_entry.errors import PeerLost
from train_entry.supervision.topology import Topology
from train_entry.supervision.torchrun import worker_environment

pytestmark = pytest.mark.usefixtures("gpu")


def in_a_job(count, function, *arguments):
    """Calls `function` with its `Ranks` in each of `count` processes, of which each pod has two."""
    store = process_group.host_store()
    return on_ranks(count, connected, store.port, function, arguments, per_node=2)


def connected(port, function, arguments):
    place = Ranks(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    torch.cuda.set_device(place.local_rank)
    return function(process_group.connect(port, 1, place, torch.device("cuda"), 120, lambda: False), *arguments)


def on_gpu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def test_a_reduce_scatter_of_one_rank_is_a_copy():
    Ranks().start_reduce_scatter(part := on_gpu(0, 0), on_gpu(1, 2)).wait()
    assert part.tolist() == [1, 2]


def every_call(ranks):
    rank, gpu = ranks.rank, current_gpu()
    total, exchanged, gathered, part = on_gpu(1 + rank), on_gpu(0, 0), on_gpu(0, 0), on_gpu(0)
    strided, sent = on_gpu([rank, 2], [3, 4], dtype=torch.int16).T, on_gpu(7 * rank)
    started = [
        ranks.start_all_reduce(total),
        ranks.start_all_to_all(exchanged, on_gpu(rank, 10 + rank)),
        ranks.start_all_gather(gathered, on_gpu(5 + rank)),
        ranks.start_reduce_scatter(part, on_gpu(1, 2 + rank)),
        ranks.start_all_reduce(dropped := on_gpu(0)),
    ]
    gpu.waits.clear()
    while started:
        started.pop(0).wait_on_stream()
    memory, dropped = weakref.ref(dropped.untyped_storage()), None
    assert gpu.waits == [] and memory() is None
    ranks.synchronize()
    assert gpu.waits == ["collective"]

    ranks.broadcast([strided], source=1)
    ranks.send(sent, 0) if rank else ranks.receive(sent, 1)
    return [each.tolist() for each in (total, exchanged, gathered, part, strided, sent)]


def test_every_call_passes_a_non_blocking_communicator_and_the_host_waits_once():
    assert in_a_job(2, every_call) == [
        [[3], [0, 1], [5, 6], [2], [[1, 3], [2, 4]], [7]],
        [[3], [10, 11], [5, 6], [5], [[1, 3], [2, 4]], [7]],
    ]


def misuse(ranks):
    other_gpu = torch.ones(1, device=f"cuda:{1 - ranks.rank}")
    dist.all_reduce(on_gpu(1))
    for refusal, message, call in [
        (RuntimeError, "NCCL Error 7", lambda: dist.all_to_all_single(on_gpu(0, 0), on_gpu(1, 2))),
        (ValueError, "must be CUDA", lambda: dist.all_gather_single(torch.zeros(2), on_gpu(1))),
        (ValueError, "dense", lambda: dist.all_reduce(on_gpu(1).to_sparse())),
        (ValueError, "contiguous", lambda: dist.all_reduce(on_gpu(1, 2, 3)[::2])),
        (TypeError, "int16", lambda: dist.broadcast(on_gpu(1, dtype=torch.int16), 0)),
        (ValueError, "world_size times", lambda: dist.all_gather_single(on_gpu(0), on_gpu(1))),
        (nccl.NcclWouldHang, "another communicator", lambda: dist.all_reduce(other_gpu)),
        (nccl.NcclWouldHang, "different calls", lambda: dist.all_reduce(on_gpu(*[1] * (1 + ranks.rank)))),
        (RuntimeError, "Duplicate GPU", lambda: dist.all_reduce(torch.ones(1, device="cuda:0"), group=new_group())),
    ]:
        with pytest.raises(refusal, match=message):
            call()


def new_group():
    return dist.new_group(backend="cpu:gloo,cuda:nccl", timeout=timedelta(seconds=60))


def test_the_stand_in_refuses_what_nccl_refuses():
    in_a_job(2, misuse)


def reduce_beside_a_failing_peer(ranks, fault):
    ranks.all_reduce(on_gpu(1))
    ranks.barrier()
    if ranks.rank == 1 and fault == "the peer aborts":
        ranks.abort()
    if ranks.rank == 1:
        return None
    if fault == "this rank aborts":
        threading.Timer(0.2, ranks.abort).start()
    with pytest.raises(PeerLost):
        ranks.start_all_reduce(on_gpu(1)).wait_on_stream()
        ranks.synchronize()


@pytest.mark.parametrize("fault", ["the peer aborts", "this rank aborts"])
def test_the_wait_before_an_update_raises_if_a_collective_on_the_stream_was_cut_off(fault):
    in_a_job(2, reduce_beside_a_failing_peer, fault)


def leave_with_a_broken_steps_tensor(ranks):
    gc.disable()
    cycle = [on_gpu(1)]
    cycle.append(cycle)
    memory, cycle, was_free = weakref.ref(cycle[0].untyped_storage()), None, []
    with mock.patch("torch.cuda.empty_cache", lambda: was_free.append(memory() is None)):
        process_group.disconnect(ranks)
    return was_free


def test_leaving_a_group_gives_the_driver_back_the_memory_that_nccl_needs_for_the_next():
    assert in_a_job(1, leave_with_a_broken_steps_tensor) == [[True]]


def transfer_with_a_silent_peer(ranks, call, device):
    values = torch.ones(1, device=device)
    ranks.send(values, 0) if ranks.rank else ranks.receive(values, 1)
    ranks.barrier()
    if ranks.rank == 0:
        threading.Timer(0.2, ranks.abort).start()
        with pytest.raises(PeerLost, match=r"called off|caused pair closure"):
            getattr(ranks, call)(values, 1)


@pytest.mark.parametrize(
    ("call", "device"),
    [
        ("receive", "cpu"),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [("send", "cpu"), ("send", "cuda")]),
    ],
)
def test_an_abort_frees_a_transfer(call, device):
    in_a_job(2, transfer_with_a_silent_peer, call, device)


def abort_beside_silent_peers(ranks, one_by_one):
    shards = ranks.split([[0, 1], [2, 3]])
    for each in (ranks, shards):
        each.all_reduce(on_gpu(1))
    ranks.barrier()
    if ranks.rank:  # their connections stay open, as a frozen pod's do
        return
    stuck = [each.start_all_reduce(on_gpu(1)) for each in (ranks, shards)]
    if one_by_one:
        with mock.patch.object(nccl, "ABORT_SECONDS", 0.5), pytest.raises(nccl.NcclWouldHang, match="nobody aborts"):
            ranks.process_group.abort()
        return
    process_group.disconnect(ranks)
    for pending in stuck:
        with pytest.raises(PeerLost):
            pending.wait()


@pytest.mark.parametrize("one_by_one", [False, pytest.param(True, marks=pytest.mark.long)])
def test_communicators_with_stuck_kernels_can_only_be_aborted_at_the_same_time(one_by_one):
    in_a_job(4, abort_beside_silent_peers, one_by_one)


def waits_of_a_step(ranks, layers, exact):
    """Returns the host's waits in the passes of a step, and those after them. Each weight has a bucket of its own."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(layers))).cuda()
    strategy, inputs, waits = Replicated(ModelState(model), exact), on_gpu(1, 2, 3, 4), current_gpu().waits
    strategy.join(ranks)
    with mock.patch.object(buffer, "BUCKET_BYTES", 64):
        numbers = strategy.track_gradients(model.parameters(), loss_terms=1, micro_batches=4)
    waits.clear()
    strategy.accumulate(numbers, lambda number: model(inputs).sum().backward())
    in_passes = len(waits)
    strategy.finish_backward()
    return in_passes, waits[in_passes:]


def waits_by_size(ranks):
    return [[waits_of_a_step(ranks, layers, exact) for layers in (2, 6)] for exact in (False, True)]


def test_the_host_waits_in_no_pass_and_no_more_often_for_a_larger_model():
    for (in_small, after_small), large in in_a_job(2, waits_by_size)[0]:
        assert (in_small, after_small) == large and in_small == 0 and after_small.count("collective") == 1


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["adamw", "adagrad", "rmsprop", "radam"])
def test_two_gpus_resume_the_state_of_the_embedding_rows_that_train(make, tmp_path, optimizer):
    values = make("classification") | {"optimizer": {"type": optimizer, "lr": 0.003}}
    values["train"] = {"max_steps": 3, "batch_size": 6, "micro_batches": 2, "exact": True, "precision": "fp16"}
    train(values, {"output": tmp_path / "whole"})
    stop_at(values, 1)
    assert on_ranks(2, stop_at, values, 2) == [2, 2]
    train(values)
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "whole")


def test_an_exact_run_sets_cuda_up_and_leaves_the_process_as_it_was(make, monkeypatch):
    def settings():
        return torch.utils.deterministic.fill_uninitialized_memory, os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with compute_settings(load_experiment(make("probe"), {"train.exact": True}).train, torch.device("cuda", 0)):
        assert torch.are_deterministic_algorithms_enabled() and settings() == (False, ":4096:8")
    assert not torch.are_deterministic_algorithms_enabled() and settings() == (True, None)


def test_the_platform_is_described_even_if_torch_refuses_the_hosts_cudnn():
    with mock.patch("torch.backends.cudnn.version", side_effect=RuntimeError("cuDNN version incompatibility")):
        assert describe_platform(torch.device("cuda", 0)).endswith("CUDA 13.0 and cuDNN 92000")


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_workers_get_expandable_segments_unless_the_user_has_set_the_allocator(make, monkeypatch, own):
    monkeypatch.setattr(os, "environ", {own: "max_split_size_mb:64"} if own else {})
    variables = worker_environment(Topology(procs=1), load_experiment(make("probe")))
    found = [value for name, value in variables.items() if name.endswith("ALLOC_CONF")]
    assert found == ["max_split_size_mb:64" if own else "expandable_segments:True"]
