site_name: Undeterred
site_dir: build/site
use_directory_urls: false  # So that the pages also open straight from the disk.
exclude_docs: "*.py"
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # The site loads nothing from another host.
  features: [content.code.copy, navigation.indexes, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # The source is only read, so no framework is needed.
            docstring_section_style: list
            docstring_style: google
            filters: ["!^_", "!^logger$"]
            group_by_category: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - README.md
  - Guide:
      - guide/README.md
      - Start:
          - guide/quickstart.md
          - guide/migration.md
          - guide/clearml.md
      - Train a model:
          - guide/trials.md
          - guide/keras.md
          - guide/lightning.md
          - guide/transformers.md
          - guide/estimator.md
          - guide/core-api.md
          - guide/callbacks.md
          - guide/splits.md
          - guide/resume.md
      - Run experiments:
          - guide/experiments.md
          - guide/search.md
          - guide/environments.md
          - guide/secrets.md
      - Track a script:
          - guide/tracking.md
          - guide/settings.md
          - guide/media-and-artifacts.md
          - guide/capture.md
      - Read results:
          - guide/client.md
          - guide/finding.md
          - guide/web.md
          - guide/reproducing.md
      - Work as a team:
          - guide/deployment.md
          - guide/server.md
          - guide/remote-runs.md
          - guide/ray.md
          - guide/slurm.md
      - Look after a store:
          - guide/storage.md
          - guide/moving-results.md
          - guide/doctor.md
  - Reference:
      - reference/README.md
      - reference/command-options.md
      - reference/commands.md
      - reference/config-keys.md
      - reference/config.md
      - reference/limits.md
      - Python API:
          - reference/api/undeterred.md
          - reference/api/client.md
          - reference/api/core.md
          - reference/api/pytorch.md
          - reference/api/callbacks.md
          - reference/api/keras.md
          - reference/api/lightning.md
          - reference/api/transformers.md
          - reference/api/estimator.md
          - reference/api/search.md
          - reference/api/clearml.md
          - reference/api/errors.md
          - reference/api/helpers.md
  - Internals:
      - internals/README.md
      - internals/architecture.md
      - internals/design.md
      - internals/reliability.md
      - internals/performance.md
