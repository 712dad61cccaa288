model:
  shared_tokenizer: true
  encoder_tokenizer: {library: sentencepiece, tokenizer_model: data/en-fr/tokenizer.model}

  train_ds:
    use_tarred_dataset: true
    metadata_file: data/en-fr/metadata.tokens.200.json
    num_workers: 0

  validation_ds:
    src_file_name: manifests/speech/sentences.txt
    tgt_file_name: manifests/speech/sentences.txt
    tokens_in_batch: 512
    num_samples: 10
    num_workers: 0
