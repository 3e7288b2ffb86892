"""Two processes on gloo, over loopback, match the gradients of one that sees the whole batch.

Each test runs this file as a script, once for each rank.
"""

import contextlib
import copy
import faulthandler
import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import torch_anf

WIDTH = 400  # A layer then fills one of DDP's buckets, so Dynamo splits the graph.
STRICT = {"backend": "anf", "options": {"strict": True}}


class Block(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)

    def forward(self, x):
        return super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        return self.blocks(x) * 3


class NetWithSlope(Net):
    def forward(self, x):
        y = super().forward(x)
        return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


# Losses


def plain(model, x):
    return model(x).square().mean()


def penalised(model, x):
    y = model(x)
    # FSDP2 takes autograd.grad for the step's backward, and would free the weights after it.
    if hasattr(model, "set_reshard_after_backward"):
        model.set_reshard_after_backward(False)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    if hasattr(model, "set_reshard_after_backward"):
        model.set_reshard_after_backward(True)
    return y.square().mean() + (slope.norm(dim=1) - 1).square().mean()


# Engines


def ddp(net):
    return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1)


def fsdp(net):
    return fully_shard(net, mesh=init_device_mesh("cpu", (2,)))


def fsdp_by_block(net):
    for block in net.blocks:
        fsdp(block)
    return fsdp(net)


# Routes


def backend_outside(wrap, net):
    return torch.compile(wrap(net), **STRICT)


def lenient_outside(wrap, net):
    return torch.compile(wrap(net), backend="anf")


def backend_by_block(wrap, net):
    for block in net.blocks:
        block.compile(**STRICT)
    return wrap(net)


def compile_by_block(wrap, net):
    for i, block in enumerate(net.blocks):
        net.blocks[i] = torch_anf.compile(block, strict=True)
    return wrap(net)


def compile_whole(wrap, net):
    return wrap(torch_anf.compile(net, strict=True))


def node_names(tensor):
    seen, todo = set(), [tensor.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [child for child, _ in node.next_functions]
    return {node.name() for node in seen}


def check(wrap, route, net_class, loss_of):
    print(wrap.__name__, route.__name__, net_class.__name__, loss_of.__name__, file=sys.stderr)
    torch.manual_seed(0)
    torch.compiler.reset()
    twin = copy.deepcopy(net := net_class())
    model = route(wrap, net)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (net, twin)]
    for batch in torch.randn(3, 2, 4, WIDTH, dtype=torch.float64):
        x = batch[dist.get_rank()].requires_grad_()
        loss = loss_of(model, x)
        assert "AnfBackward" in node_names(loss)
        loss.backward()
        loss_of(twin, batch.flatten(0, 1).requires_grad_()).backward()
        grads = [p.grad if wrap is ddp else p.grad.full_tensor() for p in net.parameters()]
        assert_close(grads, [p.grad for p in twin.parameters()], rtol=1e-9, atol=1e-12)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def check_whole_step(wrap, net_class, loss_of):
    print(wrap.__name__, "whole step", net_class.__name__, loss_of.__name__, file=sys.stderr)
    torch.manual_seed(0)
    twin = copy.deepcopy(net := net_class())
    model = wrap(net)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        with getattr(model, "no_sync", contextlib.nullcontext)():
            plain(model, 2 * x).backward()
        loss = loss_of(model, x)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    # FSDP2's weights are DTensors, so PyTorch runs its clipping and its optimiser.
    compiled = torch_anf.compile(step, strict=wrap is ddp)
    optimizers = [torch.optim.Adam(each.parameters(), eps=1e-4) for each in (net, twin)]
    for batch in torch.randn(4, 2, 4, WIDTH, dtype=torch.float64):
        loss = compiled(model, optimizers[0], batch[dist.get_rank()].requires_grad_())
        if wrap is not fsdp_by_block:  # A block by itself is too small to compile.
            assert "AnfBackward" in node_names(loss) and "TanhBackward0" not in node_names(loss)
        step(twin, optimizers[1], batch.flatten(0, 1).requires_grad_())
    weights = [p.detach() if wrap is ddp else p.full_tensor().detach() for p in net.parameters()]
    assert_close(weights, list(twin.parameters()), rtol=1e-9, atol=1e-12)
    for weight in weights:
        dist.broadcast(first := weight.clone(), 0)
        assert torch.equal(weight, first)


def check_engine(wrap):
    check_whole_step(wrap, Net, plain)
    check_whole_step(wrap, Net, penalised)
    if wrap is not fsdp_by_block:
        check_whole_step(wrap, NetWithSlope, plain)
    routes = backend_outside, backend_by_block, compile_by_block
    if wrap is not fsdp_by_block:  # A block's own hooks gather its weights, outside any graph.
        routes += (compile_whole,)
    for route, loss_of in itertools.product(routes, (plain, penalised)):
        check(wrap, route, Net, loss_of)
    if wrap is fsdp_by_block:
        return  # In eager too, it frees the weights that a gradient inside forward needs.
    for route in routes:
        check(wrap, route, NetWithSlope, plain)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        with torch._dynamo.config.patch(optimize_ddp=False):
            check(wrap, backend_outside, NetWithSlope, plain)
        if wrap is ddp:  # Dynamo cuts the graph between the gradient and what it is taken of.
            with pytest.warns(torch_anf.FallbackWarning):
                check(wrap, lenient_outside, NetWithSlope, plain)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp_by_block"])
def test_gradients_match_one_process(engine, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, engine, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    engine, store, rank = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    check_engine(globals()[engine])
    dist.barrier()
    dist.destroy_process_group()
