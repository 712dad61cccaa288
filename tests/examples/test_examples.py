import importlib
import math
import os
import re
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, peer, run, torchrun

pytestmark = pytest.mark.slow


def example(name, *arguments):
    return run(sys.executable, ROOT / "examples" / name, *arguments).stdout


def needs_asterisk():
    if not os.path.isdir("/usr/share/asterisk/sounds") and not os.environ.get("TARRED_REQUIRE_PEERS"):
        pytest.skip("needs Debian's asterisk-core-sounds packages, which .ci/run installs")


def test_the_demo_learns():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", example("train_ctc.py", "--epochs", 6))]
    assert losses[-1] < losses[0] / 2


def test_wav2vec2_hears_the_same_from_tars_and_from_files():
    peer("jiwer")
    needs_asterisk()
    output = example("score_wav2vec2.py", "--limit", 8)
    from_tars, from_files = map(float, re.findall(r"(\S+)%", output))
    assert from_tars == from_files < 30
    assert "Transcripts that differ: 0" in output


def test_whisper_is_scored_and_its_held_out_loss_falls():
    """So few words cannot show a change in the word error rate, which takes the default run."""
    peer("jiwer")
    peer("accelerate")
    needs_asterisk()
    output = example("finetune_whisper.py", "--steps", 4, "--batch-size", 2, "--held-out", 6)
    before, after = (list(map(float, own)) for own in re.findall(r"WER \w+: (\S+)%.*loss (\S+)", output))
    assert max(before[0], after[0]) < 60
    assert after[1] < 0.8 * before[1]


def test_a_speech_llm_batch_is_within_its_cap_and_only_answers_are_labels(tmp_path, monkeypatch):
    peer("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    script = importlib.import_module("speech_llm_batch")
    chat = script.Chat()
    tokenizer, batches = chat.tokenizer, list(script.make_loader(tmp_path, chat, 400))
    assert sum(len(batch["key"]) for batch in batches) == 152
    assert 360 < max(batch["input_ids"].numel() for batch in batches) <= 400
    for batch in batches:
        for row, text in enumerate(batch["text"]):
            ids, labels, length = (batch[name][row] for name in ("input_ids", "labels", "input_ids_lengths"))
            learnt = labels != -100
            assert tokenizer.decode(labels[learnt]) == f"{text}<|im_end|>"
            assert labels[learnt].equal(ids[learnt])
            assert tokenizer.decode(ids[:length][~learnt[:length]]).endswith("<|im_start|>assistant\n")
            assert batch["attention_mask"][row].tolist() == [at < length for at in range(len(ids))]
            assert (ids == chat.audio_id).sum() == math.ceil(batch["audio_lengths"][row] / 1280)
    assert "152 clips" in example("speech_llm_batch.py")


def test_speakers_are_told_apart():
    needs_asterisk()
    assert float(re.findall(r"accuracy (\S+)%", example("train_speaker.py", "--epochs", 3))[-1]) > 80


@pytest.mark.parametrize("name", ["train_language_model.py", "train_translation.py"])
def test_held_out_loss_falls(name):
    needs_asterisk()
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", example(name, "--epochs", 4))]
    assert losses[-1] < 0.95 * losses[0]


def test_a_killed_llama_goes_on_with_two_processes_and_its_mix_anneals(tmp_path):
    peer("transformers")
    needs_asterisk()
    script = [ROOT / "examples/pretrain_llama.py", tmp_path, "--steps", 100]
    with subprocess.Popen(list(map(str, [sys.executable, *script])), stdout=subprocess.PIPE, text=True) as first:
        output = "".join(first.stdout.readline() for _ in range(3))
        first.kill()
        output += first.stdout.read()
    assert first.returncode == -signal.SIGKILL
    output += torchrun(2, *script).stdout
    reports = re.findall(r"step (\d+)  loss (\S+)  tokens: en (\d+)  fr (\d+)", output)
    steps, losses, english, french = (list(map(float, column)) for column in zip(*reports, strict=True))
    assert steps == list(range(10, 101, 10))
    assert [en + fr for en, fr in zip(english, french, strict=True)] == [step * 8 * 128 for step in steps]
    assert french[6] / (70 * 8 * 128) == pytest.approx(0.1, abs=0.01)
    assert (french[9] - french[6]) / (30 * 8 * 128) == pytest.approx(0.7, abs=0.06)
    assert losses[-1] < 0.8 * losses[0]
