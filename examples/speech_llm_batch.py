"""Batches for a speech LLM: a chat with placeholders for the audio, a loss on the answer alone, and a cap on tokens.

pip install transformers

The model puts its audio encoder's frames where `input_ids` has the placeholder. Its memory grows with all of a batch's
tokens (placeholders, prompt, answer and padding), so that is what `batch_tokens` has to count.
"""

import argparse
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import tarred_datasets as td

CORPUS = Path(__file__).parent.parent / "manifests/speech/train.json"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUDIO = "<|audio|>"
RATE = 16000
SAMPLES_PER_PLACEHOLDER = 1280  # An encoder that gives a frame every 80 ms.
SLACK = 0.1  # Seconds by which a clip may be longer than its line says, through rounding or its codec.
NO_LOSS = -100


class Chat:
    """The tokens of a sample, and their count before its audio is read. One method makes both, so they agree."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tokenizer.add_tokens([AUDIO], special_tokens=True)
        self.audio_id = self.tokenizer.convert_tokens_to_ids(AUDIO)

    def prompt_and_answer(self, line: Mapping[str, Any], samples: float) -> tuple[list[int], list[int]]:
        placeholders = AUDIO * math.ceil(samples / SAMPLES_PER_PLACEHOLDER)
        turn = {"role": "user", "content": f"{placeholders}\nWrite down what is said, in the language {line['lang']}."}
        prompt = self.tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        prompt_ids, answer_ids = self.tokenizer([prompt, line["text"]], add_special_tokens=False).input_ids
        return prompt_ids, [*answer_ids, self.tokenizer.eos_token_id]

    def cost(self, line: Mapping[str, Any]) -> int:
        return sum(map(len, self.prompt_and_answer(line, (line["duration"] + SLACK) * RATE)))

    def transform(self, sample: dict[str, Any], context: Any) -> dict[str, Any]:
        prompt, answer = self.prompt_and_answer(context.line, len(sample["audio"]))
        return sample | {
            "input_ids": prompt + answer,
            "attention_mask": [1] * len(prompt + answer),
            "labels": [NO_LOSS] * len(prompt) + answer,  # Unshifted, as transformers takes them.
        }


def make_loader(folder: Path, chat: Chat, batch_tokens: int) -> td.Loader:
    td.pack(CORPUS, folder / "tars", 4)
    speech = td.AudioDataset(
        folder / "tars",
        sample_rate=RATE,
        transform=chat.transform,
        costs={"tokens": chat.cost},
        pad_values={"input_ids": chat.tokenizer.pad_token_id, "labels": NO_LOSS},
        cache_dir=folder,
    )
    return td.Loader(speech, batch_tokens=batch_tokens, shuffle=True)


def main(folder: Path, batch_tokens: int) -> None:
    chat = Chat()
    batches = list(make_loader(folder, chat, batch_tokens))
    sizes = [batch["input_ids"].numel() for batch in batches]
    padding = 1 - sum(int(batch["attention_mask"].sum()) for batch in batches) / sum(sizes)
    print(f"{sum(len(batch['key']) for batch in batches)} clips in {len(batches)} batches, {padding:.1%} padding")
    print(f"The largest has {max(sizes)} tokens, of at most {batch_tokens}.")
    ids, labels, mask = (batches[0][name][0] for name in ("input_ids", "labels", "attention_mask"))
    print(f"The model reads: {chat.tokenizer.decode(ids[mask == 1])!r}")
    print(f"It learns:       {chat.tokenizer.decode(labels[labels != NO_LOSS])!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-tokens", type=int, default=1024, help="the cap on a padded batch")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().batch_tokens)
