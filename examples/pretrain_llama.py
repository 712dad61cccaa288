"""Pretrain a small Llama on bytes, from pickled shards, with a mix that turns from English to French.

Kill it at any time and run it again, on any number of processes that divides the batch: it goes on where it stood.

pip install transformers; apt-get install asterisk-core-sounds-en asterisk-core-sounds-fr
python pretrain_llama.py runs/llama
torchrun --nproc-per-node 2 pretrain_llama.py runs/llama
"""

import argparse
import os
import pickle
from pathlib import Path

import asterisk
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import tarred_datasets as td

END, LENGTH, ROWS_PER_STEP, SAVE_EVERY = 256, 128, 8, 10


def write_shards(folder: Path, language: str) -> None:
    """Pickled lists of documents, as a tokenizing script would leave them."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = dict.fromkeys(asterisk.transcripts(language).values())
    documents = [{"id": number, "input_ids": [*text.encode(), END]} for number, text in enumerate(texts)]
    for shard in range(4):
        (folder / f"shard_{shard}.pkl").write_bytes(pickle.dumps(documents[shard::4]))


def make_loader(folder: Path, steps: int, world_size: int) -> td.Loader:
    sources = {name: td.TokenDataset(folder / name, LENGTH, packing="documents") for name in ("en", "fr")}
    all_tokens = steps * ROWS_PER_STEP * LENGTH
    mix = td.Mix(sources, by="tokens", schedule={0: [9, 1], 0.7 * all_tokens: [3, 7]})
    return td.Loader(mix, batch_size=ROWS_PER_STEP // world_size, steps=steps)


def main(folder: Path, steps: int) -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    checkpoint = folder / "checkpoint.pt"
    if rank == 0 and not checkpoint.exists():
        for language in ("en", "fr"):
            write_shards(folder / language, language)
    if dist.is_initialized():
        dist.barrier()

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=END + 1, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    loader = make_loader(folder, steps, world_size)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
        loss = wrapped(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % SAVE_EVERY == 0 or step == steps):
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, folder / "next.pt")
            (folder / "next.pt").replace(checkpoint)
            tokens = "  ".join(f"{name} {own['tokens']:.0f}" for name, own in loader.consumed().items())
            print(f"step {step}  loss {loss.item():.3f}  tokens: {tokens}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="For the shards and the checkpoint.")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    main(options.folder, options.steps)
