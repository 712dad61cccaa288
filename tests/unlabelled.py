"""Speech without text, noise, and the sections of self-supervised configs."""

from helpers import RATE, encode, noise, write_lines, write_tar

NEST = "nemo.collections.asr.modules.ssl_modules"


def clips(folder, signals, **extra):
    """The keys of a section for the clips as loose files, and those for the same clips in a tar."""
    members = {f"c{index}.wav": encode(signal) for index, signal in enumerate(signals)}
    tar = write_tar(folder / "audio_0.tar", members)
    lines = [
        {"audio_filepath": name, "duration": len(signal) / RATE} | extra
        for name, signal in zip(members, signals, strict=True)
    ]
    for name, data in members.items():
        (folder / name).write_bytes(data)
    listed = [line | {"audio_filepath": str(folder / line["audio_filepath"])} for line in lines]
    loose = {"manifest_filepath": str(write_lines(folder / "loose.json", listed))}
    manifest = write_lines(folder / "tarred.json", [line | {"shard_id": 0} for line in lines])
    return loose, {"is_tarred": True, "manifest_filepath": str(manifest), "tarred_audio_filepaths": str(tar)}


def sections(folder, seconds, **extra):
    """A section for each way to read clips of these lengths. Clip i is `noise(frames, seed=i)`."""
    loose, tarred = clips(folder, [noise(int(own * RATE), index) for index, own in enumerate(seconds)], **extra)
    common = {"sample_rate": RATE, "batch_size": 4, "shuffle": False, "num_workers": 0}
    lhotse = {"use_lhotse": True, "force_finite": True}
    return {"loose": common | loose, "tarred": common | tarred, "lhotse": common | tarred | lhotse}


def noise_manifest(folder, *signals, **extra):
    return clips(folder / "noise", signals, **extra)[0]["manifest_filepath"]
