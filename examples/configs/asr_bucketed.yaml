# Buckets on disk: the short clips twice in each epoch, in larger batches.
model:
  sample_rate: 16000
  tokenizer: {dir: data/english, type: bpe}

  train_ds:
    is_tarred: true
    manifest_filepath: [[data/bucket1/tarred_audio_manifest.json], [data/bucket2/tarred_audio_manifest.json]]
    tarred_audio_filepaths: [[data/bucket1/audio__OP_0..1_CL_.tar], [data/bucket2/audio__OP_0..1_CL_.tar]]
    batch_size: 1
    bucketing_batch_size: [12, 8]
    bucketing_weights: [2, 1]
    bucketing_strategy: synced_randomized
