"""Fine-tunes a pretrained GPT-2 on a local text, compiled and in eager, and compares the two.

Each run has a process of its own, so that its peak memory is its own. They take turns step by
step, so that noise hits both alike.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class CompileClock(logging.Handler):
    """Adds up the times in torch_anf's log."""

    seconds = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.seconds += record.seconds


def batches(options: argparse.Namespace) -> Iterator[torch.Tensor]:
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has fewer than {options.length} tokens")
    windows = tokens.unfold(0, options.length, 1)
    for _ in range(options.steps):
        yield windows[torch.randint(len(windows), (options.batch,))]


def train(options: argparse.Namespace, compiled: bool, pipe: Connection) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    if compiled:
        model = torch.compile(model, backend="anf", options={"strict": True})
    log = logging.getLogger("torch_anf")
    log.setLevel(logging.INFO)
    log.addHandler(clock := CompileClock())
    for batch in batches(options):
        pipe.recv()
        start = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((loss.item(), time.perf_counter() - start))
    pipe.send((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, clock.seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "README.md")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")

    context, pipes = multiprocessing.get_context("spawn"), []
    for compiled in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(options, compiled, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    rows = []
    for step in range(options.steps):
        row = []
        for pipe in pipes:
            pipe.send("go")
            row += pipe.recv()
        rows.append(row)
        print(f"step {step:2}  eager {row[0]:.4f} in {row[1]:.2f} s  anf {row[2]:.4f} in {row[3]:.2f} s")

    (eager_memory, _), (memory, our_share) = (pipe.recv() for pipe in pipes)
    eager_step, step_time = (statistics.median(row[i] for row in rows[1:]) for i in (1, 3))
    print(f"largest difference in loss  {max(abs(row[0] - row[2]) for row in rows):.1e}")
    print(f"step  {step_time:.2f} s, {eager_step / step_time:.2f}x eager's speed")
    print(f"peak memory  {memory:.0f} MB, {memory / eager_memory:.2f}x eager's")
    # Eager's first step is slower than its others too, so that is the one to take away.
    dynamo_share = rows[0][3] - rows[0][1] - our_share
    print(f"compile time  torch_anf {our_share:.2f} s, Dynamo {dynamo_share:.2f} s")


if __name__ == "__main__":
    main()
