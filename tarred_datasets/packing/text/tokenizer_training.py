"""A SentencePiece model, trained on the texts that are to be packed."""

import io
from collections.abc import Iterable

import sentencepiece

from tarred_datasets.errors import ConfigError

_TRAINING_SENTENCES = 2_000_000
_THREADS = 16  # The model's file notes the count, so it must not depend on the machine.


def train(texts: Iterable[str], vocab_size: int) -> bytes:
    """The file of a BPE model of a sample of `texts`, with the IDs 0 to 3 for padding, unknown, BOS and EOS."""
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(0)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for text in texts for line in text.split("\n") if line.strip()),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            input_sentence_size=_TRAINING_SENTENCES,
            max_sentence_length=1 << 16,
            num_threads=_THREADS,
            minloglevel=2,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
        )
    except RuntimeError as error:
        raise ConfigError(f"No tokenizer of {vocab_size} pieces can be trained on this text: {error}") from None
    return model.getvalue()
