"""A survey as one self-contained page. It has no script, and its policy lets it load nothing."""

from collections.abc import Iterator
from html import escape

import numpy as np

from tarred_datasets.audio.clips import read_clip
from tarred_datasets.audio.encode import encode
from tarred_datasets.catalogs.nemo.labels import LABEL_KEYS
from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, ManifestError, ShardError
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.text.transcripts import Transcripts
from tarred_datasets.tools import plots
from tarred_datasets.tools.survey import Survey

_RATE = 16000
_MOST_SECONDS = 30.0
_MOST_BARS = 40
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_STYLE = """
:root { color-scheme: light dark; --a: #2f6fd0; --b: #d9730d; --faint: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.1em; margin: 1.6em 0 .4em; } h1, p, td { overflow-wrap: anywhere; }
dl { display: flex; flex-wrap: wrap; gap: .6em 2.5em; } dt { opacity: .7; } dd { margin: 0; font-size: 1.35em; }
td { padding: .15em 1.2em .15em 0; vertical-align: top; } td:first-child { white-space: nowrap; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 0 2em; }
svg, img, audio { display: block; width: 100%; } text { font-size: 11px; fill: currentColor; }
.grid { stroke: var(--faint); } .s0 { fill: var(--a); } .s1 { fill: var(--b); }
polyline { fill: none; stroke-width: 2; } .l0 { stroke: var(--a); } .l1 { stroke: var(--b); }
.clip { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(320px, 100%), 1fr)); gap: .5em 2em;
  border-top: 1px solid var(--faint); padding: 1em 0; }
.clip p { margin: 0 0 .5em; white-space: pre-wrap; } .clip img { height: 100px; }
.wave { height: 50px; stroke: var(--a); } .about { opacity: .7; }
"""


def page(survey: Survey, title: str, clips: int) -> str:
    facts = survey.to_json()
    total = (
        ("Hours", f"{facts['hours']:,.2f}") if "hours" in facts else (survey.unit.title(), f"{facts[survey.unit]:,}")
    )
    figures = [("Kind", survey.kind), ("Samples", f"{facts['samples']:,}"), total, ("Shards", f"{facts['shards']:,}")]
    decimals = 2 if survey.unit == "seconds" else 0
    figures += [
        (f"{name.title()} {survey.unit}", f"{facts['lengths'][name]:,.{decimals}f}")
        for name in ("min", "median", "max")
    ]
    figures += [(f"Left out: {reason}", f"{count:,}") for reason, count in survey.filtered.items()]
    rows = (
        f"<tr><td><code>{own['setting']}={own['value']}</code><td>{escape(own['why'])}" for own in facts["suggestions"]
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title><style>{_STYLE}</style>',
        f"<h1>{escape(title)}</h1><dl>",
        *(f"<div><dt>{escape(name)}<dd>{escape(value)}</div>" for name, value in figures),
        f'</dl><h2>Suggested settings</h2><table>{"".join(rows)}</table><div class="plots">',
        *(f"<section><h2>{escape(name)}</h2>{plot}</section>" for name, plot in _plots(survey)),
        "</div>",
    ]
    if survey.rows is not None and clips:
        # From the shortest to the longest, since the ends are where the surprises are.
        places = np.unique(np.linspace(0, len(survey.lengths) - 1, clips).round().astype(int))
        parts += ["<h2>Clips, from the shortest to the longest</h2>"]
        parts += [_clip(survey.rows, *survey.lengths.ranked(place)) for place in places.tolist()]
    return "\n".join(parts) + "\n"


def visible(name: str) -> str:
    """A character or label as something that can be seen."""
    return "␣" if name == " " else name if name.isprintable() and name.strip() else ascii(name)[1:-1] or "(empty)"


def _plots(survey: Survey) -> Iterator[tuple[str, str]]:
    bins = survey.histogram()
    speech = survey.unit == "seconds"
    labels = [f"{own['from']:g}" for own in bins]
    yield (
        "Durations" if speech else "Lengths",
        plots.bars([own["count"] for own in bins], labels, survey.unit, "samples", True),
    )
    amounts = (survey.per_shard() / (3600 if speech else 1)).tolist()
    yield (
        "Shard balance",
        plots.bars(amounts, list(map(str, range(len(amounts)))), "shard", "hours" if speech else survey.unit),
    )
    if not survey.fixed:
        budgets = [survey.budget * 2.0**power for power in range(-2, 4)]
        modes = {"bucketing": True, "no bucketing": False}
        series = {name: [survey.padding(budget, on) for budget in budgets] for name, on in modes.items()}
        yield "Padding against batch budget", plots.lines(series, [f"{b:g}" for b in budgets], survey.cap, "padding")
    for name, tally in survey.tallies.items():
        if len(common := tally.most_common(_MOST_BARS)) > 1:
            title = f"{name.title()}: {len(tally):,}"
            if len(tally) > _MOST_BARS:
                title += f", the {_MOST_BARS} most common"
            yield title, plots.bars([count for _, count in common], [visible(own) for own, _ in common], name, "count")


def _clip(rows: ListedRows, row: int, seconds: float) -> str:
    record = rows.line(row)
    about = [str(record["audio_filepath"]), f"{seconds:.2f} s"]
    about += [f"{key} {record[key]}" for key in (*LABEL_KEYS, "speaker", "lang") if record.get(key) is not None]
    if seconds > _MOST_SECONDS:
        about.append(f"the first {_MOST_SECONDS:g} s are shown")
    text = ""
    try:
        text = str(Transcripts().text(record))
        with OpenFiles() as files:
            clip = read_clip(rows.member(row, files), record.get("offset") or 0, min(seconds, _MOST_SECONDS), _RATE)
            samples = np.nan_to_num(realise(clip, np.float32), posinf=1, neginf=-1)
    except (DecodeError, ShardError, ManifestError) as error:
        player, pictures = "", f"<p>{escape(str(error))}</p>"
    else:
        player = f'<audio controls src="{plots.data_url("audio/wav", encode(samples, _RATE, "wav"))}"></audio>'
        pictures = plots.waveform(samples) + plots.spectrogram(samples)
    words = f'<p class="about">{escape(" · ".join(about))}</p><p class="transcript" dir="auto">{escape(text)}</p>'
    return f'<div class="clip"><div>{words}{player}</div><div>{pictures}</div></div>'
