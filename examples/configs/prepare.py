"""Pack the sample data into data/, where the example configs look for it."""

import tarred_datasets as td

SPEECH, PAIRS = "manifests/speech", "manifests/text/pairs.tsv"

td.pack(f"{SPEECH}/train.json", "data/speech", 4, shuffle=True)
td.pack(f"{SPEECH}/train.json", "data/bucket1", 2, max_duration=2)
td.pack(f"{SPEECH}/train.json", "data/bucket2", 2, min_duration=2)
td.pack(f"{SPEECH}/speakers.json", "data/speakers", 2)
td.pack_translation(PAIRS, PAIRS, "data/en-fr", train_vocab_size=200, nemo_layout=True, tokens_in_batch=200)
td.pack_text(f"{SPEECH}/sentences.txt", "data/english", train_vocab_size=80)
td.pack_text(PAIRS, "data/french", field=1, train_vocab_size=80)
