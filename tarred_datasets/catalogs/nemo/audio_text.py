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
    """The kept lines of speech-to-text manifests, as a sequence of named tuples.

    `parser` turns a transcript into IDs when an entry is read; without one, `text_tokens` is None. With
    `index_by_file_id`, `mapping` gives the indices of each file ID.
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
