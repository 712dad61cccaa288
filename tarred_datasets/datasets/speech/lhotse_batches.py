"""Speech to text as NeMo's Lhotse loader delivers it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tarred_datasets.catalogs.opening import Data
from tarred_datasets.datasets.speech.transcribed import _TarredAudioToTextDataset
from tarred_datasets.engine.collation.padding import Allocate
from tarred_datasets.engine.tags import Tags
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.text.transcripts import Transcripts, is_aggregate


class LhotseStyleDataset(_TarredAudioToTextDataset):
    """Gives int32 audio lengths, tokens padded with 0, and no BOS or EOS. A `lang` tag is the default language."""

    def __init__(
        self,
        tars: Data,
        manifests: Paths | None,
        *,
        text_field: str = "text",
        lang_field: str = "lang",
        tags: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.tags = dict(tags or {})
        self._transcripts = Transcripts(text_field, lang_field, self.tags.get("lang"))
        super().__init__(tars, manifests, **options)
        read = ["lang"] if is_aggregate(self.manifest_processor.parser) else []
        self.rows.tags = Tags(self.tags, defaults=["lang"], read=read)

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> tuple[torch.Tensor, ...]:
        audio, lengths, *rest = super().collate(samples, allocate)
        return audio, lengths.int(), *rest
