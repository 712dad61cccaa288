"""Tiny models under the Trainer.

Under torchrun this scores, takes one step, goes on with the runs of one rank, and then trains until it is killed.
"""

import json
import os
import pickle
import signal
import sys
from pathlib import Path

import torch
import transformers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

import tarred_datasets as td

START, END, FRAMES = 30, 31, 20


def whisper(**config):
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "num_mel_bins": 4, "d_model": 8, "max_source_positions": FRAMES // 2, "init_std": 0.5}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 8}
    tokens = {"decoder_start_token_id": START, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None, **config)
    return transformers.WhisperForConditionalGeneration(config)


def llama(**config):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes, **config))


def spell(line):
    return [START, *(ord(letter) % START for letter in line["text"]), END]


def frames(audio, lengths):
    return 10 * audio[:, : 4 * FRAMES].reshape(-1, 4, FRAMES), torch.full_like(lengths, FRAMES)


def speech(folder, **options):
    return td.AudioDataset(folder, sample_rate=16000, tokenizer=spell, **options)


def make(model, run, train=None, held_out=None, *, options=None, given=None, kind=Seq2SeqTrainer, **settings):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.01}
    args = Seq2SeqTrainingArguments(str(run), **quiet | settings)
    trainer = kind(model, args, train_dataset=train, eval_dataset=held_out, **given or {})
    features = {"features": frames} if model.main_input_name == "input_features" else {}
    td.attach_to_trainer(trainer, **features | (options or {}))
    return trainer


def scores(data, run):
    def shapes(prediction):
        return {"shapes": [own.shape for own in (prediction.inputs, prediction.losses)]}

    settings = {"predict_with_generate": True, "generation_max_length": 6, "include_for_metrics": ["inputs", "loss"]}
    trainer = make(whisper(), run, options={"batch_duration": 0.3}, given={"compute_metrics": shapes}, **settings)
    outputs = [trainer.predict(dataset) for dataset in (speech(data), speech(data).select([7]))]
    assert outputs[1].metrics["test_shapes"] == [(1, 4, FRAMES), (1,)]
    return [(own.keys, own.predictions.tolist(), own.label_ids.tolist(), own.metrics["test_loss"]) for own in outputs]


def one_step(data, run, batch_size, accumulation):
    """The weights after one step of plain gradient descent over 11 clips."""
    plain = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0, "max_steps": 1}
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    trainer = make(whisper(), run, speech(data).select(range(5, 16)), **plain, **sizes)
    return trainer.train().training_loss, trainer.model.state_dict()


def train_and_log(data, run, accumulation, kill_after=None):
    """Go on for two epochs. Each rank logs the step, epoch and key of what it is given."""

    def logged(batch):
        step = trainer.state.global_step
        with open(run / f"seen-{trainer.args.world_size}-{trainer.args.process_index}.jsonl", "a") as log:
            log.writelines(json.dumps([step, int(trainer.state.epoch), key]) + "\n" for key in batch["key"])
        if step == kill_after:
            trainer.accelerator.wait_for_everyone()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
    settings |= {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 2}
    trainer = make(whisper(), run, speech(data), options={"inputs": logged}, **settings)
    trainer.train(any(run.glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    data, run = map(Path, sys.argv[1:])
    results = scores(data, run), one_step(data, run, 2, 3)
    (run / f"results-{os.environ['RANK']}.pkl").write_bytes(pickle.dumps(results))
    for begun in sorted(run.glob("alone-*")):
        train_and_log(data, begun, 2)
    train_and_log(data, run, 2, kill_after=5)
