"""A tiny Canary model's config, with its tokenizers and lines."""

from helpers import RATE, corpus, train_tokenizer

NAMES = (
    "nospeech endoftext startoftranscript startofcontext transcribe translate en de emo:undefined pnc nopnc itn noitn "
    "timestamp notimestamp diarize nodiarize"
)
SPECIAL = ["<pad>", *(f"<|{name}|>" for name in NAMES.split())]
CANARY = "nemo.collections.common.tokenizers.canary_tokenizer"
ASR = "nemo.collections.asr"


def tokenizer_dir(folder, **options):
    train_tokenizer(folder, **options)
    (folder / "vocab.txt").write_text("a\n")
    return {"dir": str(folder), "type": "bpe"}


def tokenizer_section(folder, aggregate=True):
    special = tokenizer_dir(folder / "special", vocab_size=64, user_defined_symbols=SPECIAL)
    if not aggregate:
        return special | {"custom_tokenizer": {"_target_": f"{CANARY}.CanaryBPETokenizer"}}
    langs = {
        "spl_tokens": special,
        "en": tokenizer_dir(folder / "en"),
        "de": tokenizer_dir(folder / "de", vocab_size=30),
    }
    return {"dir": None, "type": "agg", "langs": langs, "custom_tokenizer": {"_target_": f"{CANARY}.CanaryTokenizer"}}


def prompt_fields(index):
    """Every third line is translated, and lines have one to four words."""
    task = {"taskname": "ast", "target_lang": "de"} if index % 3 == 2 else {"taskname": "asr", "target_lang": "en"}
    answer = " ".join(["amber", "fjord", "grove", "jetty"][: 1 + index % 4])
    return task | {"source_lang": "en", "pnc": ["yes", "no"][index % 2], "answer": answer}


def prompted_source(folder, prefix="u", fields=prompt_fields, size=12):
    data = corpus(folder, [size // 2] * 2, prefix=prefix, seconds=lambda index: (2 + index % 5) / 8, extra=fields)
    return {"manifest_filepath": str(data.manifest), "tarred_audio_filepaths": f"{folder}/audio__OP_0..1_CL_.tar"}


def model_config(tokenizer, prompt_format):
    decoder = {
        "max_sequence_length": 96,
        "hidden_size": 16,
        "inner_size": 16,
        "num_layers": 1,
        "num_attention_heads": 1,
    }
    return {
        "sample_rate": RATE,
        "prompt_format": prompt_format,
        "prompt_defaults": [{"role": "user", "slots": {"source_lang": "<|de|>", "pnc": "<|nopnc|>"}}],
        "model_defaults": {"asr_enc_hidden": 16, "lm_enc_hidden": 16, "lm_dec_hidden": 16},
        "tokenizer": tokenizer,
        "preprocessor": {"_target_": f"{ASR}.modules.AudioToMelSpectrogramPreprocessor", "features": 16, "dither": 0},
        "encoder": {
            "_target_": f"{ASR}.modules.ConformerEncoder",
            "feat_in": 16,
            "n_layers": 1,
            "d_model": 16,
            "n_heads": 1,
        },
        "transf_decoder": {
            "_target_": f"{ASR}.modules.transformer.get_nemo_transformer",
            "model_name": None,
            "pretrained": False,
            "encoder": None,
            "pre_ln_final_layer_norm": True,
            "config_dict": decoder | {"pre_ln": True},
        },
        "head": {"_target_": f"{ASR}.parts.submodules.token_classifier.TokenClassifier", "hidden_size": 16},
        "decoding": {"strategy": "beam", "beam": {"beam_size": 1, "max_generation_delta": 2}},
        "loss": {"_target_": "nemo.collections.common.losses.smoothed_cross_entropy.SmoothedCrossEntropyLoss"},
        "multitask_metrics_cfg": {
            "log_prediction": False,
            "metrics": {
                "wer": {"_target_": f"{ASR}.metrics.WER", "constraint": ".source_lang==.target_lang"},
                "bleu": {"_target_": f"{ASR}.metrics.BLEU", "constraint": ".source_lang!=.target_lang"},
            },
        },
        "optim": {"name": "adamw", "lr": 0.02, "sched": {"name": "CosineAnnealing", "warmup_steps": 1}},
    }
