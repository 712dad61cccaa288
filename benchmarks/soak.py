"""Memory and descriptors over 200 short epochs with workers."""

import corpora
import psutil
from timing import header, isolated, row, touch

import tarred_datasets as td

EPOCHS = (10, 50, 100, 200)


def soak(persistent: bool) -> list[str]:
    corpus = corpora.clips("wav", 3)
    dataset = td.TarredAudioToCharDataset(corpus.tars, corpus.manifest, corpora.LABELS, 16000).select(range(0, 4096, 8))
    loader, seen = (
        td.Loader(dataset, batch_duration=100, shuffle=True, num_workers=2, persistent_workers=persistent),
        [],
    )
    for epoch in range(1, EPOCHS[-1] + 1):
        sum(map(touch, loader))
        if epoch in EPOCHS:
            family = [psutil.Process(), *psutil.Process().children()]
            memory = sum(process.memory_full_info().pss for process in family) / 1e6
            seen.append(f"{memory:.0f} MB, {sum(process.num_fds() for process in family)}")
    return seen


if __name__ == "__main__":
    header("Memory and descriptors of all processes", *(f"Epoch {epoch}" for epoch in EPOCHS))
    for name, persistent in (("Persistent workers", True), ("Fresh workers", False)):
        row(name, *isolated(lambda: soak(persistent)))  # noqa: B023
