"""Debian's Asterisk prompts as manifest lines: real 8 kHz speech with transcripts.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav
"""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path

SOUNDS = Path("/usr/share/asterisk/sounds")
VOICES = {"en": "en_US_f_Allison", "fr": "fr_CA_f_June", "ru": "ru_RU_f_IvrvoiceRU"}


def recordings(lang: str) -> dict[str, Path]:
    """Each prompt's name and file."""
    folder = SOUNDS / VOICES[lang]
    found = {str(path.relative_to(folder).with_suffix("")): path for path in sorted(folder.rglob("*.wav"))}
    if not found:
        raise SystemExit(f"{folder} has no recordings. Run: apt-get install asterisk-core-sounds-{lang}-wav")
    return found


def transcripts(lang: str) -> dict[str, str]:
    """Each prompt's name and text."""
    path = Path(f"/usr/share/doc/asterisk-core-sounds-{lang}/core-sounds-{lang}.txt.gz")
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run: apt-get install asterisk-core-sounds-{lang}")
    pairs = (line.partition(":") for line in gzip.decompress(path.read_bytes()).decode("utf-8-sig").splitlines())
    return {name.strip(): text.strip() for name, colon, text in pairs if colon and not name.startswith(";")}


def write_manifest(path: Path, lines: Iterable[dict[str, object]]) -> Path:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
