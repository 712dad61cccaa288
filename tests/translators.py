"""Real tokenizers of translation models, with small vocabularies, and tiny models to go with them."""

import json

import sentencepiece
import torch
from helpers import WORDS, peer, train_tokenizer

LANGUAGES = {
    "nllb": ("deu_Latn", "fra_Latn"),
    "m2m100": ("de", "fr"),
    "mbart": ("de_DE", "fr_XX"),
    "mbart50": ("de_DE", "fr_XX"),
    "t5": (None, None),
    "marian": (None, None),
}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def _pieces(model):
    """With their scores, and without the first three, which are special."""
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    return [(processor.id_to_piece(n), processor.get_score(n)) for n in range(3, len(processor))]


def _numbered(path, tokens):
    path.write_text(json.dumps({token: n for n, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


def translator(kind, folder):
    """The tokenizer, which is also saved in `folder`. Marian's targets have a model of their own."""
    transformers = peer("transformers")
    model = train_tokenizer(folder / "source")
    scored = _pieces(model)
    pieces = [piece for piece, _ in scored]
    if kind == "marian":
        target = train_tokenizer(folder / "target", model_type="word", vocab_size=len(WORDS) + 3)
        tokens = ["</s>", "<unk>", ">>fr<<", *pieces, *(piece for piece, _ in _pieces(target)), "<pad>"]
        made = transformers.MarianTokenizer(str(model), str(target), _numbered(folder / "all.json", tokens))
    elif kind == "m2m100":
        codes = peer("transformers.models.m2m_100.tokenization_m2m_100").FAIRSEQ_LANGUAGE_CODES["m2m100"]
        vocab = _numbered(folder / "all.json", _SPECIAL + pieces)
        made = transformers.M2M100Tokenizer(vocab, str(model), additional_special_tokens=[f"__{c}__" for c in codes])
    elif kind == "nllb":
        merges = [(p[:at], p[at:]) for p in pieces for at in range(1, len(p)) if p[:at] in pieces and p[at:] in pieces]
        made = transformers.NllbTokenizer({token: n for n, token in enumerate(_SPECIAL + pieces)}, merges)
    elif kind == "t5":
        made = transformers.T5Tokenizer([("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored], extra_ids=0)
    elif kind == "mbart":
        made = transformers.MBartTokenizer([(token, 0.0) for token in _SPECIAL] + scored)
    else:
        made = transformers.MBart50Tokenizer([("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *scored])
    made.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def own_pairs(kind, folder, sources, targets):
    """As transformers' own guide to translation tokenizes them."""
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained(folder)
    if LANGUAGES[kind][0]:
        tokenizer.src_lang, tokenizer.tgt_lang = LANGUAGES[kind]
    return [tokenizer(source, text_target=target) for source, target in zip(sources, targets, strict=True)]


def tiny_model(kind, tokenizer):
    """With random weights."""
    transformers = peer("transformers")
    pad, eos = tokenizer.pad_token_id, tokenizer.eos_token_id
    options = {"vocab_size": max(tokenizer.get_vocab().values()) + 1, "d_model": 16, "pad_token_id": pad}
    options |= {"eos_token_id": eos, "decoder_start_token_id": pad if kind in ("t5", "marian") else eos}
    if kind == "t5":
        options |= {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        options |= {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    model_type = {"nllb": "m2m_100", "m2m100": "m2m_100", "mbart50": "mbart"}.get(kind, kind)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
