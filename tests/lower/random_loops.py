"""Random loops, made of what machine code can hold. `python random_loops.py 0 500` checks some.

The state is two matrices `a` and `b`, a row `v` and a number `s`. Values stay near 1, so that an
error can neither die away nor be lost in rounding.
"""

import random
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from support import assert_parity, bytecode, leaf, source

import torch_anf

# In these, M stands for any matrix, V for a row and S for a number.
MATRICES = """
M + M; M - V; M * M; M * S; M.sin(); M.tanh(); M.sigmoid(); (M * M + 1).log(); (M * M + 1).rsqrt()
F.silu(M); F.softplus(M); M / (1 + M.square()); M.clamp(-0.3, 0.4); torch.maximum(M, V)
torch.where(M > 0.1, M, M); (M > V) * M; M.detach() + M; M.clone(); torch.zeros_like(a) + V
xs[t]; xs[-1 - t]; xs[t] * M; M @ w; M @ w.t(); F.linear(M, w, V); (M @ M.t()) @ M / 8
V.expand_as(a); M.sum(1, keepdim=True) * V; M - M.mean(0); M * M.t().contiguous().t()
M.flatten().view_as(a); M.t().reshape(a.shape); (M[:, None] * M[None]).mean(1)
(M[:, :, None] * M[:, None]).sum(2); torch.bmm(M[:, :, None] * w, M[:, :, None])[..., 0]
M.roll(1, 0); M.roll(-2, 1); M.roll((1, 1), (0, 1)); F.pad(M, (1, 0))[:, :-1]
F.pad(M, (1, 1, 1, 1), value=0.5)[2:, :-2]; F.pad(M[1:], (0, 0, 0, 1))
torch.cat([M[1:], M[:1]]); torch.cat([M[:, :1], M[:, 1:]], 1); torch.stack([M, M]).sum(0)
torch.stack([M, M], -1)[..., 1]; torch.cat([M, M], 1).chunk(2, 1)[0]; torch.cat([M, M])[::2]
M[picks]; M.index_select(0, picks); M.index_add(0, picks, M); M.softmax(1); M.log_softmax(0)
M * (t % 3) / 2; M.gather(0, picks[:, None].expand_as(a)); M * M.std(0); M - M.var()
M.scatter_add(0, picks[:, None].expand_as(a), M); M.index_put((picks[:1],), V, accumulate=True)
M * picks[:, None] / len(a); M[(picks + t) % len(a)]
"""
ROWS = """
V + V; V * S; V.cos(); M[0]; M[-1]; M[t % 2]; M.mean(0); (M + xs[t]).amax(0); w @ V; V @ w
w.diagonal() * V; torch.diag(V) @ V; (M + xs[t]).logsumexp(0); M.t() @ M[:, 0]; V.roll(1); V.atan()
(M + xs[t]).max(0).values; M[(V + xs[t, 0]).argmin() % len(a)]; M[:2].prod(0); M[picks[:1], :][0]
"""
NUMBERS = (
    "S * S; S + 0.5; S.cos(); M.mean(); V[1]; M[1, 0]; V @ V / len(v); (V + 2).norm(); xs[t, 0, 0]"
)
STATEMENTS = """
a = (M).sin(); b = (M).sin(); v = (V).sin(); s = (S).sin(); a = a + 0.1 * (M).tanh(); a, b = b, a
a, b = (M).tanh(), a; b = a; v = a[0]; b = xs[t]; total = total + (M).sin().mean()
v = (V).sin()|a = a.clone()|a[0] = v; b = b * 1|b[:, 1:] += a[:, :-1].sin()
s = (S).sin()|v = v + 0|v[t % 2] = s
a = a.clone()|a[1, 1] *= 0.5; b = b * 1|b[b > 0.5] = 0.2; kept.append((M).sin()); kept.append(a)
"""
SIZES = [(2, 2), (3, 5), (17, 3), (8, 16), (2, 33), (9, 9), (40, 2), (7, 70), (12, 48)]
SIZES += [(5, 2), (3, 6), (2, 10), (4, 3)]  # In registers, the last of which is partly used.


def choices(table):
    return [x.strip() for line in table.strip().splitlines() for x in line.split(";")]


def filled(rng, text, depth):
    def one(letter):
        names, table = {"M": ("ab", MATRICES), "V": ("v", ROWS), "S": ("s", NUMBERS)}[letter]
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(names)
        return f"({filled(rng, rng.choice(choices(table)), depth - 1)})"

    return "".join(one(x) if x in "MVS" else x for x in text)


def statements(rng, count, may_branch):
    lines = []
    for _ in range(count):
        if may_branch and rng.random() < 0.15:
            lines.append(rng.choice(["if a.sum() > 0.1:", "if t % 2 == 0:", "if s < 0.3:"]))
            lines += ["    " + x for x in statements(rng, 2, False)]
            lines += ["else:", *("    " + x for x in statements(rng, 1, False))] * rng.randrange(2)
        elif may_branch and rng.random() < 0.15:
            lines.append(rng.choice(["for _ in range(t % 3):", "for _ in range(t % 2 + 1):"]))
            inside = statements(rng, 2, rng.random() < 0.5)
            lines += ["    " + x for x in inside]
        else:
            lines += filled(rng, rng.choice(choices(STATEMENTS)), 2).split("|")
    return lines


def program(seed):
    rng = random.Random(seed)
    body = "\n        ".join(statements(rng, rng.randint(2, 6), True))
    results = ", ".join(rng.sample(["a", "b", "v", "s", "total"], rng.randint(1, 4)))
    return f"""
import torch
import torch.nn.functional as F

def loop(a, b, v, s, w, xs, picks, trips):
    total, kept = s * 0, [a]
    for t in range(trips):
        {body}
    return {results}, torch.stack(kept)
"""


def is_chaotic(loop, args):
    """Whether eager itself magnifies a tiny change, so that rounding alone would fail the check."""
    nudged = [x * (1 + 1e-13) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    return any((x - y).abs().max() > 1e-9 for x, y in zip(loop(*args), loop(*nudged)))


def check(seed, folder):
    """Says whether the forward and the backward loop both had machine code."""
    path = Path(folder) / f"loop_{seed}.py"
    path.write_text(program(seed))
    loop = runpy.run_path(str(path))["loop"]
    rows, columns = SIZES[seed % len(SIZES)]

    def arguments(trips, rows=rows):
        a, b, v, s = leaf(rows, columns), leaf(columns, rows).t(), leaf(columns), leaf()
        w, xs = leaf(columns, columns) / columns, leaf(20, rows, columns)
        return a, b, v, s, w, xs, torch.randint(rows, (rows,)), trips

    calls = [(10,), (1,), (19,)] + [(9, rows + 1), (9, rows + 14)] * (seed % 4 == 0)
    torch.manual_seed(2)
    if is_chaotic(loop, arguments(19)):
        calls = [(3,), (1,)]
    assert_parity(loop, *(lambda x=x: arguments(*x) for x in calls), build=source, tolerance=1e-6)
    return "no machine code" not in bytecode(loop, *arguments(10))


if __name__ == "__main__":
    torch_anf._C.set_verifying(True)
    seeds, failures, whole = range(int(sys.argv[1]), int(sys.argv[2])), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            try:
                whole += check(seed, folder)
            except torch_anf.UnsupportedError:
                continue  # Aliases that differ between branches can't always be staged.
            except Exception as error:
                failures += 1
                print(f"# seed {seed}: {str(error)[:400]}{program(seed)}", flush=True)
    print(f"{len(seeds) - failures} of {len(seeds)} passed, {whole} wholly as machine code")
    sys.exit(failures > 0)
