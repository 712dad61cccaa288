"""Speech-to-text manifests as NeMo presents them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.parsing import as_manifest
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.engine.lines import Line
from tarred_datasets.formats.json_lines import ParseFunc
from tarred_datasets.storage.patterns import PathLike, Paths
from tarred_datasets.text.transcripts import Parser, Transcripts, is_aggregate


class AudioText(NamedTuple):
    id: int
    audio_file: str
    duration: float | None
    text_tokens: list[int] | None
    offset: float | None
    text_raw: Any
    speaker: Any
    orig_sr: int | None
    lang: str | None


class ASRAudioText(Selection[AudioText]):
    """The lines of speech-to-text manifests, as a read-only sequence of named tuples. No audio is read.

    An entry has NeMo's fields: `id` (the line's number among all lines, from 0), `audio_file`, `duration`,
    `text_tokens`, `offset`, `text_raw`, `speaker`, `orig_sr` and `lang`. It is built when it is asked for. Lines that
    are marked `_skipme` are left out.

    Args:
        manifests_files: Manifests of JSON lines, as a path, URL or pattern, or a list of those.
        parse_func: A function of each raw line and the manifest's path, like the `manifest_parse_func` of
            `td.TarredAudioToCharDataset`.
        parser: A function from a transcript to its IDs, which gives `text_tokens`. A line's `token_labels` take
            precedence. With neither, `text_tokens` is None.
        min_duration: Leave out lines of fewer seconds. A line with a null duration passes both limits.
        max_duration: Leave out lines of more seconds.
        max_number: Keep only this many lines, the first that pass the limits. None or 0 keeps all.
        do_sort_by_duration: Put the shortest first. As in NeMo, it is ignored with `index_by_file_id`.
        index_by_file_id: Provide `mapping`.
        cache_dir: Where parsed manifests are kept, as for `td.TarredDataset`.
        storage_options: How to reach a server or an object store, as for `td.TarredDataset`.

    Example:
        ```python
        lines = td.ASRAudioText("data/train/tarred_audio_manifest.json", max_duration=20)
        hours = sum(entry.duration for entry in lines) / 3600
        ```
    """

    def __init__(
        self,
        manifests_files: Paths | PagedManifest,
        parse_func: ParseFunc | None = None,
        *,
        parser: Parser | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_number: int | None = None,
        do_sort_by_duration: bool = False,
        index_by_file_id: bool = False,
        cache_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        manifest = as_manifest(manifests_files, cache_dir, storage_options, parse_func)
        super().__init__(manifest, min_duration, max_duration, max_number, do_sort_by_duration, index_by_file_id)
        self.parser = parser
        self._transcripts = Transcripts()

    @property
    def mapping(self) -> dict[str, list[int]]:
        """The indices of the entries that have each file ID. It needs `index_by_file_id=True`."""
        return self._index()

    def _entry(self, line: Line) -> AudioText:
        transcripts, parser = self._transcripts, self.parser
        audio_file, duration, offset = self._clip(line)
        return AudioText(
            id=line.entry,
            audio_file=audio_file,
            duration=duration,
            text_tokens=transcripts.tokens(line, parser, is_aggregate(parser)) if parser else line.get("token_labels"),
            offset=offset,
            text_raw=transcripts.text(line),
            speaker=line.get("speaker"),
            orig_sr=line.get("orig_sample_rate"),
            lang=transcripts.lang(line),
        )


class AudioTextByFields(ASRAudioText):
    """The same, with transcripts and languages from any fields."""

    def __init__(self, manifest: PagedManifest, transcripts: Transcripts, **options: Any) -> None:
        super().__init__(manifest, **options)
        self._transcripts = transcripts
