"""Real tokenizers of translation models, with small vocabularies, and tiny models to go with them."""

import json

import sentencepiece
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
