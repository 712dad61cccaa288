"""Speak sentences.txt in several espeak-ng voices, and write the clips and their manifests beside it."""

import io
import json
import subprocess
from pathlib import Path

import soundfile
import soxr

HERE = Path(__file__).parent
VOICES = {"us_m": "en-us", "us_f": "en-us+f3", "gb_m": "en-gb+m3", "gb_f": "en-gb+f2"}
RATE = 16000


def main() -> None:
    (HERE / "audio").mkdir(exist_ok=True)
    lines: dict[str, list[str]] = {"train": [], "valid": [], "speakers": []}
    for number, text in enumerate((HERE / "sentences.txt").read_text().splitlines()):
        for turn, (speaker, voice) in enumerate(VOICES.items()):
            command = ["espeak-ng", "--stdout", "-z", "-v", voice, "-s", str(160 + 10 * ((number + turn) % 3)), text]
            audio, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
            audio, name = 0.8 * soxr.resample(audio, rate, RATE), f"audio/{speaker}_{number:02}.opus"
            soundfile.write(HERE / name, audio, RATE, "OPUS", format="OGG", compression_level=0.94)
            line = {"audio_filepath": name, "duration": len(audio) / RATE, "text": text, "speaker": speaker}
            held_out = number % 5 == 0 and turn == number // 5 % len(VOICES)
            lines["valid" if held_out else "train"].append(json.dumps(line | {"lang": "en", "synthetic": True}) + "\n")
            if number < 4:
                lines["speakers"].append(
                    json.dumps({"audio_filepath": name, "duration": line["duration"], "label": speaker}) + "\n"
                )
    for split, own in lines.items():
        (HERE / f"{split}.json").write_text("".join(own))


if __name__ == "__main__":
    main()
