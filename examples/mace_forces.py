"""Trains MACE, from the mace package and unmodified, on the energies and forces of small molecules.

Every batch has its own numbers of molecules, atoms and bonds. Sizes are run-time values, so nothing
compiles after the first few steps. The data is synthetic: pip install mace-torch is all it needs.
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from speed import compare_on
from torch import Tensor, nn

import torch_anf

with torch.serialization.safe_globals([slice]):  # e3nn 0.4 loads a pickle as it is imported.
    from e3nn import o3
    from mace import modules

Batch = dict[str, Tensor]

CUTOFF = 2.5
ELEMENTS = [1, 8]
SITES = torch.cartesian_prod(*[torch.arange(3.0)] * 3)
# Of the Morse potential between each two elements.
DEPTHS = torch.tensor([[0.10, 0.25], [0.25, 0.15]])
LENGTHS = torch.tensor([[1.2, 1.0], [1.0, 1.3]])


def molecule() -> Batch:
    """A cluster of 4 to 14 atoms on a shaken lattice, with its energy and forces."""
    count = random.randint(4, 14)
    sites = SITES[(SITES - 2 * torch.rand(3)).norm(dim=1).argsort()[:count]]
    positions = (1.2 * sites + 0.2 * (torch.rand(count, 3) - 0.5)).requires_grad_()
    kinds = torch.randint(len(ELEMENTS), (count,))
    edges = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False).nonzero().T
    distances = (positions[edges[0]] - positions[edges[1]]).norm(dim=1)
    pairs = kinds[edges[0]], kinds[edges[1]]
    decay = (-2 * (distances - LENGTHS[pairs])).exp()
    fading = (1 - (distances / CUTOFF) ** 4) ** 2
    energy = (DEPTHS[pairs] * (decay.square() - 2 * decay) * fading).sum() / 2
    return {
        "positions": positions.detach(),
        "node_attrs": F.one_hot(kinds, len(ELEMENTS)).float(),
        "edge_index": edges,
        "energy": energy.detach()[None],
        "forces": -torch.autograd.grad(energy, positions)[0],
    }


def collate(molecules: list[Batch]) -> Batch:
    """Joins molecules into one graph, with the fields that MACE's own loader gives."""
    counts = torch.tensor([len(one["positions"]) for one in molecules])
    starts = F.pad(counts.cumsum(0), (1, 0))
    edges = torch.cat([one["edge_index"] + at for one, at in zip(molecules, starts)], dim=1)
    joined = ("positions", "node_attrs", "energy", "forces")
    return {name: torch.cat([one[name] for one in molecules]) for name in joined} | {
        "edge_index": edges,
        "shifts": torch.zeros(edges.size(1), 3),
        "unit_shifts": torch.zeros(edges.size(1), 3),
        "cell": torch.zeros(3 * len(molecules), 3),
        "batch": torch.arange(len(molecules)).repeat_interleave(counts),
        "ptr": starts,
    }


def make_model(width: int) -> nn.Module:
    block = modules.RealAgnosticResidualInteractionBlock
    return modules.MACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=len(ELEMENTS),
        hidden_irreps=o3.Irreps(f"{width}x0e + {width}x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(ELEMENTS)),
        avg_num_neighbors=7.0,
        atomic_numbers=ELEMENTS,
        correlation=2,
        gate=F.silu,
        radial_MLP=[32],
    )


def make_loss(model: nn.Module) -> Callable[[Batch], Tensor]:
    def loss(batch: Batch) -> Tensor:
        found = model(batch, training=True)
        per_atom = (found["energy"] - batch["energy"]) / batch["ptr"].diff()
        return per_atom.square().mean() + F.mse_loss(found["forces"], batch["forces"])

    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--plot", default="mace_forces.png")
    options = parser.parse_args()

    warnings.filterwarnings("ignore", "The TorchScript type system")  # From scripting in e3nn.
    random.seed(0)
    torch.manual_seed(0)
    molecules, unseen = ([molecule() for _ in range(count)] for count in (1000, 50))
    model = make_model(options.width)
    loss = make_loss(model)
    compiled = torch_anf.compile(loss, strict=True)

    def sample() -> Batch:
        return collate(random.sample(molecules, random.randint(4, 6)))

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, options.steps)
    start = time.perf_counter()
    for step in range(options.steps):
        batch = sample()
        optimizer.zero_grad()
        value = compiled(batch)
        value.backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // 10, 1) == 0:
            sizes = f"{len(batch['positions'])} atoms, {batch['edge_index'].size(1)} edges"
            seconds = time.perf_counter() - start
            print(f"step {step:5}  loss {value.item():.2e}  {sizes}  {seconds:.0f} s", flush=True)

    batch = collate(unseen)
    found, wanted = model(batch)["forces"].detach().flatten(), batch["forces"].flatten()
    print(f"relative error {(found - wanted).norm() / wanted.norm():.2e} on unseen molecules")
    compare_on(loss, compiled, [(sample(),) for _ in range(15)])

    plt.scatter(wanted, found, s=2)
    plt.gca().set(xlabel="true force", ylabel="predicted force", title="Unseen molecules")
    plt.savefig(options.plot)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
