# A character CTC model that NeMo can train as it stands: see examples/train_nemo.py.
name: small_ctc

model:
  sample_rate: 16000
  labels: [" ", a, b, c, d, e, f, g, h, i, j, k, l, m, "n", o, p, q, r, s, t, u, v, w, x, "y", z, "'"]

  train_ds:
    is_tarred: true
    manifest_filepath: data/speech/tarred_audio_manifest.json
    tarred_audio_filepaths: data/speech/audio__OP_0..3_CL_.tar
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 16
    shuffle: true
    max_duration: 16.7
    augmentor:
      gain: {prob: 0.5, min_gain_dbfs: -6, max_gain_dbfs: 6}

  validation_ds:
    manifest_filepath: manifests/speech/valid.json
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 4
    shuffle: false

  test_ds:
    manifest_filepath: null
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 4
    shuffle: false

  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    sample_rate: ${model.sample_rate}
    features: 32

  encoder:
    _target_: nemo.collections.asr.modules.ConvASREncoder
    feat_in: 32
    activation: relu
    jasper:
      - {filters: 48, repeat: 1, kernel: [7], stride: [2], dilation: [1], dropout: 0.0, residual: false}

  decoder:
    _target_: nemo.collections.asr.modules.ConvASRDecoder
    feat_in: 48
    num_classes: 28
    vocabulary: ${model.labels}

  optim:
    name: adamw
    lr: 0.01
    sched: {name: CosineAnnealing, warmup_steps: 2}

trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 2
  logger: false
  enable_checkpointing: false

exp_manager:
  exp_dir: runs
  name: ${name}
  create_tensorboard_logger: false
  resume_if_exists: true
  resume_ignore_no_checkpoint: true
  checkpoint_callback_params: {monitor: step, mode: max, every_n_epochs: 0, every_n_train_steps: 3}
