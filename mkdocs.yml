site_name: shardwire
site_description: An async, prefetching data service for machine-learning training
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - installing.md
  - tutorial.md
  - Guides: [formats.md, stores.md, training.md, composing.md, operating.md, security.md, migrating.md]
  - Reference: [api.md, commands.md, specification.md, performance.md, changelog.md]
  - Internals: [architecture.md, contributing.md]

theme:
  name: material
  font: false # or every reader's browser would call a third party
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, core, protos]
          options:
            allow_inspection: false # reads the source, so no framework need be installed
            preload_modules: [shardwire_core, shardwire_protos]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__(getitem|iter|len)__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
