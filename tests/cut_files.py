"""Cuts and Shars in Lhotse's layout, written without it."""

import gzip
import json

from helpers import RATE, encode, noise, write_tar


def recording(name, source, frames, channels=(0,), kind="file", **more):
    sources = [{"type": kind, "channels": list(channels), "source": str(source)}]
    lengths = {"sampling_rate": RATE, "num_samples": frames, "duration": frames / RATE}
    return {"id": name, "sources": sources, **lengths, "channel_ids": list(channels), **more}


def cut(name, audio, start=0, duration=None, channel=0, text="a b", **more):
    duration = audio["duration"] if duration is None else duration
    spoken = {"id": name, "recording_id": audio["id"], "start": 0, "duration": duration, "channel": channel}
    spoken |= {"text": text, "language": "en"} if text else {}
    kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
    placed = {"id": name, "start": start, "duration": duration, "channel": channel}
    return placed | {"supervisions": [spoken], "recording": audio, "type": kind} | more


def write_cuts(path, cuts):
    data = "".join(json.dumps(own) + "\n" for own in cuts).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def clip(number):
    return noise(1600 + 160 * number, number)


def shar(folder, sizes=(4, 4, 3), suffix=".jsonl.gz", text="a b"):
    """Cut cN has `clip(N)`, the custom recording `target_audio` with `clip(N)` reversed, and the JSON field `label`."""
    folder.mkdir(exist_ok=True)
    for shard, size in enumerate(sizes):
        numbers = range(sum(sizes[:shard]), sum(sizes[:shard]) + size)
        held = {n: recording(f"r{n}", "", len(clip(n)), kind="shar") for n in numbers}
        cuts = [cut(f"c{n}", held[n], text=text, custom={"target_audio": held[n]}) for n in numbers]
        write_cuts(folder / f"cuts.{shard:06}{suffix}", cuts)
        if text:
            write_cuts(folder / f"label.{shard:06}{suffix}", [{"cut_id": f"c{n}", "label": n % 2} for n in numbers])
        for field, step in (("recording", 1), ("target_audio", -1)):
            pairs = (((f"c{n}.wav", encode(clip(n)[::step])), (f"c{n}.json", b"{}")) for n in numbers)
            write_tar(folder / f"{field}.{shard:06}.tar", [member for pair in pairs for member in pair])
    return folder
