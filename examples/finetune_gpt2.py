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
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers


class CompileClock(logging.Handler):
    """Reads from torch_anf's log when Dynamo handed over its graph."""

    handed_over = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.handed_over = time.perf_counter() - record.seconds


def train(name: str, batches: list[list[list[int]]], system: str, pipe: Connection) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    if system != "eager":
        options = {"strict": True} if system == "anf" else None
        model = torch.compile(model, backend=system, fullgraph=True, options=options)
    log = logging.getLogger("torch_anf")
    log.setLevel(logging.INFO)
    log.addHandler(clock := CompileClock())

    pipe.send("ready")
    starts, passes = [], []
    for batch in torch.tensor(batches):
        pipe.recv()
        starts.append(time.perf_counter())
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        passes.append(time.perf_counter() - starts[-1])
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((loss.item(), time.perf_counter() - starts[-1]))

    dynamo_share = clock.handed_over - starts[0]
    # All else that makes the first forward and backward slower counts as ours: recording and
    # planning, but also cold memory and the guards that Dynamo builds afterwards.
    our_share = passes[0] - statistics.median(passes[1:]) - dynamo_share
    pipe.send((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, our_share, dynamo_share))


def sample_batches(options: argparse.Namespace) -> list[list[list[int]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has fewer than {options.length} tokens")
    windows = torch.tensor(tokens).unfold(0, options.length, 1)
    torch.manual_seed(0)
    return windows[torch.randint(len(windows), (options.steps, options.batch))].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "README.md")
    parser.add_argument("--peer", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")

    batches, context = sample_batches(options), multiprocessing.get_context("spawn")
    pipes, workers = [], []
    for system in (peer := options.peer, "anf"):
        ours, theirs = context.Pipe()
        arguments = options.model, batches, system, theirs
        workers.append(context.Process(target=train, args=arguments, daemon=True))
        workers[-1].start()
        theirs.close()
        ours.recv()  # Loading a model must not slow the other's first step.
        pipes.append(ours)
    rows = []
    for step in range(options.steps):
        row = []
        for pipe in pipes:
            pipe.send("go")
            row += pipe.recv()
        rows.append(row)
        print("step {:2}  {} {:.4f} in {:.2f} s  anf {:.4f} in {:.2f} s".format(step, peer, *row))

    (peer_memory, _, _), (memory, our_share, dynamo_share) = (pipe.recv() for pipe in pipes)
    for worker in workers:
        worker.join()
    peer_step, step_time = (statistics.median(row[i] for row in rows[1:]) for i in (1, 3))
    print(f"largest difference in loss  {max(abs(row[0] - row[2]) for row in rows):.1e}")
    print(f"step  {step_time:.2f} s, {peer_step / step_time:.2f}x {peer}'s speed")
    print(f"peak memory  {memory:.0f} MB, {memory / peer_memory:.2f}x {peer}'s")
    print(f"compile time  torch_anf at most {our_share:.2f} s, Dynamo {dynamo_share:.2f} s")


if __name__ == "__main__":
    main()
