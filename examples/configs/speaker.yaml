model:
  train_ds:
    is_tarred: true
    manifest_filepath: data/speakers/tarred_audio_manifest.json
    tarred_audio_filepaths: data/speakers
    sample_rate: 16000
    labels: null
    batch_size: 4
    augmentor:
      speed: {prob: 0.5, min_speed_rate: 0.95, max_speed_rate: 1.05}
      noise: {prob: 0.5, manifest_path: manifests/speech/valid.json, min_snr_db: 10, max_snr_db: 20}

  validation_ds:
    manifest_filepath: manifests/speech/speakers.json
    sample_rate: 16000
    batch_size: 4

  decoder:
    _target_: nemo.collections.asr.modules.SpeakerDecoder
