# `make docs` builds the site. `build/pages` links to the files of the checkout that it shows, so
# that a link between them is the same on the site and in the repository.
site_name: Fuseline
docs_dir: build/pages
site_dir: build/site
strict: true
validation: {absolute_links: warn, anchors: warn, omitted_files: warn, unrecognized_links: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            filters: ["!^_"]
            members_order: __all__
            show_if_no_docstring: true
            separate_signature: true
            show_bases: false
            show_signature_annotations: true
            show_source: false

nav:
  - README.md
  - docs/installing.md
  - docs/tutorial.md
  - Guides:
      - docs/guides/hugging-face.md
      - docs/guides/choosing-a-precision.md
      - docs/guides/serving.md
      - docs/guides/shipping-to-c.md
      - docs/guides/troubleshooting.md
  - Compiling:
      - docs/sources.md
      - docs/python.md
      - docs/python-code.md
      - docs/accelerate.md
      - docs/precision.md
      - docs/dynamic-sizes.md
      - docs/torch-compile.md
      - docs/torchscript.md
      - docs/onnx.md
      - docs/deploying.md
      - docs/profiling.md
  - Reference:
      - docs/reference.md
      - docs/command.md
      - docs/cpp.md
      - docs/environment.md
      - docs/operators.md
      - docs/operator-list.md
      - docs/formats.md
      - docs/performance.md
      - docs/glossary.md
      - CHANGELOG.md
  - For compiler engineers:
      - docs/architecture.md
      - docs/ir.md
      - docs/passes.md
      - docs/minifier.md
      - docs/fx.md
      - docs/testing.md
      - CONTRIBUTING.md
