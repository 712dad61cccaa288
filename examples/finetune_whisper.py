"""Fine-tune Whisper on Debian's English and French Asterisk prompts, and score held-out prompts before and after.

pip install transformers accelerate jiwer
apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav asterisk-core-sounds-fr asterisk-core-sounds-fr-wav

The encoder is frozen, so that a CPU will do. The held-out prompts have the voices and the subject of the others.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import asterisk
import jiwer
from transformers import AutoModelForSpeechSeq2Seq, AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

import tarred_datasets as td

MODEL = "openai/whisper-tiny"
LANGUAGES = ("en", "fr")
NOTE = re.compile(r"[\[<(]")  # As in "[ascending tones]": described, not spoken.


def prompts(lang: str) -> Iterator[dict[str, object]]:
    texts = asterisk.transcripts(lang)
    for name, path in asterisk.recordings(lang).items():
        if texts.get(name) and not NOTE.search(texts[name]):
            yield {"audio_filepath": str(path), "text": texts[name], "lang": lang, "prompt": name}


def main(folder: Path, steps: int, batch_size: int, held_out: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, add_prefix_space=True)  # Whisper begins its text with a space.
    model = AutoModelForSpeechSeq2Seq.from_pretrained(MODEL)
    model.freeze_encoder()
    model.get_input_embeddings().requires_grad_(False)  # So few recordings have hardly any of its 51,865 tokens.

    lines = (line for lang in LANGUAGES for line in prompts(lang))
    td.pack(asterisk.write_manifest(folder / "loose.json", lines), folder / "tars", 8, shuffle=True)
    speech = td.AudioDataset(folder / "tars", sample_rate=16000, tokenizer=tokenizer, max_duration=10, cache_dir=folder)
    train, test = td.random_split(speech, [len(speech) - held_out, held_out], by="prompt")

    settings = Seq2SeqTrainingArguments(
        str(folder / "run"),
        max_steps=steps,
        learning_rate=1e-4,
        warmup_steps=steps // 10,
        predict_with_generate=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = Seq2SeqTrainer(model, settings, train_dataset=train)
    td.attach_to_trainer(trainer, batch_size=batch_size, features=td.WhisperLogMel(model.config.num_mel_bins))

    def texts(rows: list[list[int]]) -> list[str]:
        decoded = (tokenizer.decode([i for i in row if i != -100], skip_special_tokens=True) for row in rows)
        return list(map(BasicTextNormalizer(), decoded))

    def report(when: str) -> None:
        said, heard, losses = {}, {}, []
        for lang in LANGUAGES:
            part = test.select(lambda line, lang=lang: line["lang"] == lang)
            output = trainer.predict(part, language=lang, task="transcribe", max_length=64)
            said[lang], heard[lang] = texts(output.label_ids.tolist()), texts(output.predictions.tolist())
            losses.append(output.metrics["test_loss"])
        overall = jiwer.wer(*([text for lang in LANGUAGES for text in side[lang]] for side in (said, heard)))
        each = ", ".join(f"{lang} {jiwer.wer(said[lang], heard[lang]):.1%}" for lang in LANGUAGES)
        print(f"\nWER {when}: {overall:.1%} ({each}), held-out loss {sum(losses) / len(losses):.3f}", flush=True)

    print(f"{len(train)} recordings to train on, {len(test)} held out")
    report("before")
    trainer.train()
    report("after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="how many batches to train on")
    parser.add_argument("--batch-size", type=int, default=4, help="recordings in a batch")
    parser.add_argument("--held-out", type=int, default=100, help="about how many recordings to score")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.steps, options.batch_size, options.held_out)
