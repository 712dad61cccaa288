# Subwords, in batches by duration, with log-mel features from the workers.
model:
  sample_rate: 16000
  labels: []
  tokenizer: {dir: data/english, type: bpe}

  train_ds:
    is_tarred: true
    manifest_filepath: data/speech/tarred_audio_manifest.json
    tarred_audio_filepaths: data/speech
    batch_duration: 40
    features: true
    on_error: skip
    max_errors: 10

  validation_ds:
    manifest_filepath: [manifests/speech/valid.json, manifests/speech/train.json]
    max_utts: 8
    batch_size: 4

  preprocessor: {features: 80, window_size: 0.025}
