"""Trains a compiled critic with a gradient penalty on several processes, by DDP or FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/distributed_penalty.py [--fsdp]

The critic learns the Wasserstein distance between two Gaussians whose means are 1 apart.
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# These keep autograd.grad in one compiled graph with what it differentiates.
torch._dynamo.config.trace_autograd_ops = True
torch._dynamo.config.optimize_ddp = False


class Critic(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        layers = [nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        self.net = nn.Sequential(*layers, nn.Linear(width, 1))

    def forward(self, real: Tensor, fake: Tensor, between: Tensor) -> tuple[Tensor, Tensor]:
        """The distance and the penalty. One call gives both, as DDP expects."""
        (slope,) = torch.autograd.grad(self.net(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return self.net(real).mean() - self.net(fake).mean(), penalty


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the parameters")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    if options.fsdp:
        model = fully_shard(Critic(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(Critic())
    model = torch.compile(model, backend="anf", options={"strict": True})
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(1, options.steps + 1):
        real, fake = torch.randn(256, 2) + torch.tensor([0.6, 0.8]), torch.randn(256, 2)
        between = real.lerp(fake, torch.rand(256, 1)).requires_grad_()
        distance, penalty = model(real, fake, between)
        optimizer.zero_grad()
        (50 * penalty - distance).backward()
        optimizer.step()
        if step % max(options.steps // 5, 1) == 0:
            dist.all_reduce(totals := torch.stack([distance, penalty]).detach())
            if dist.get_rank() == 0:
                means = totals / dist.get_world_size()
                print("step {:4}  distance {:.3f}  penalty {:.4f}".format(step, *means))


if __name__ == "__main__":
    main()
    # Only now. If DDP were the group's last owner, freeing it could deadlock with gloo's threads.
    dist.destroy_process_group()
