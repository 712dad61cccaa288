"""The Hugging Face Trainer, with a very small wav2vec2. It gets `audio` as its input and `tokens` as its labels."""

from collections.abc import Mapping
from typing import Any

import common
import torch
from transformers import Trainer, TrainingArguments, Wav2Vec2Config, Wav2Vec2ForCTC, set_seed

import tarred_datasets as td


def spell(line: Mapping[str, Any]) -> list[int]:
    return [common.LABELS.index(letter) for letter in line["text"].lower() if letter in common.LABELS]


def make_model() -> Wav2Vec2ForCTC:
    set_seed(0)
    convolution = {"conv_dim": [32], "conv_kernel": [320], "conv_stride": [320], "feat_extract_norm": "layer"}
    encoder = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    blank = len(common.LABELS)
    head = {"vocab_size": blank + 1, "pad_token_id": blank, "ctc_loss_reduction": "mean", "ctc_zero_infinity": True}
    return Wav2Vec2ForCTC(Wav2Vec2Config(**convolution, **encoder, **head, layerdrop=0.0))


def main() -> None:
    data, run = common.arguments()
    speech = td.AudioDataset(data, sample_rate=16000, tokenizer=spell)
    settings = TrainingArguments(
        str(run),
        num_train_epochs=common.EPOCHS,
        learning_rate=common.LEARNING_RATE,
        save_steps=common.SAVE_EVERY,
        eval_strategy="epoch",
        dataloader_num_workers=1,
        use_cpu=True,
        report_to="none",
    )
    trainer = Trainer(make_model(), settings, train_dataset=speech, eval_dataset=speech.select(range(10)))
    td.attach_to_trainer(trainer, batch_duration=20)
    trainer.train(resume_from_checkpoint=any(run.glob("checkpoint-*")))
    if trainer.is_world_process_zero():
        torch.save(trainer.model.state_dict(), run / "weights.pt")


if __name__ == "__main__":
    main()
