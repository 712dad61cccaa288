# A weighted mix with one tokenizer per language. The sample speech is all English, so the French tag is only for show.
model:
  sample_rate: 16000
  tokenizer:
    type: agg
    langs:
      en: {dir: data/english, type: bpe}
      fr: {dir: data/french, type: bpe}

  train_ds:
    use_lhotse: true
    batch_duration: 40
    use_bucketing: true
    reweight_temperature: 0.5
    input_cfg:
      - type: nemo_tarred
        manifest_filepath: data/bucket1/sharded_manifests/manifest__OP_0..1_CL_.json
        tarred_audio_filepaths: data/bucket1/audio__OP_0..1_CL_.tar
        weight: 9
      - type: nemo_tarred
        manifest_filepath: data/bucket2/sharded_manifests/manifest__OP_0..1_CL_.json
        tarred_audio_filepaths: data/bucket2/audio__OP_0..1_CL_.tar
        weight: 1
        lang_field: target_lang
        tags: {lang: fr}
