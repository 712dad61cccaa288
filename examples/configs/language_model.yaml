model:
  tokenizer: {library: sentencepiece, tokenizer_model: data/english/tokenizer.model}
  dataset: {max_seq_length: 32, num_workers: 0}

  train_ds:
    is_tarred: true
    tarred_text_filepaths: data/english
    file_name: data/english/metadata.json
    batch_size: 4

  validation_ds:
    file_name: manifests/speech/sentences.txt
    tokens_in_batch: 256
    num_samples: -1
    num_workers: 0
