site_name: tarred_datasets
site_description: Tar-sharded PyTorch datasets for speech and NLP
site_dir: build/site
use_directory_urls: false  # So that the pages also open from a folder, without a server.
strict: true
exclude_docs: /site/*.py
not_in_nav: /repository/
hooks: [docs/site/hooks.py]
extra_css: [site/style.css]
watch: [tarred_datasets]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The anchors that GitHub makes.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The source is read, not imported, so the build needs no torch.
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Loading and its guarantees: loader.md
  - Resuming and trainers: resuming.md
  - Train with NeMo:
      - migration.md
      - configs.md
      - speech.md
      - labels.md
      - canary.md
      - self-supervised.md
  - Fine-tune Whisper:
      - Whisper and others: whisper.md
      - hugging-face.md
      - parquet.md
  - Train your own speech model:
      - audio.md
      - parts.md
      - augmentation.md
      - features.md
      - relabelling.md
  - Pretrain from token shards:
      - language-models.md
      - token-files.md
      - text-packing.md
      - tokenizing.md
  - Translate: text.md
  - Mix and split: composing.md
  - Clusters and object stores:
      - clusters.md
      - storage.md
      - scale.md
      - speed.md
  - Prepare and check data:
      - packing.md
      - sources.md
      - tools.md
      - data.md
      - lhotse.md
      - samples.md
      - decoding.md
  - Your own format or batch: plugins.md
  - Common errors: errors.md
  - Reference: reference.md
  - About:
      - benchmarks.md
      - limits.md
      - internals.md
