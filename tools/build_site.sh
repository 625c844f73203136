#!/bin/bash
# usage: build_site.sh PYTHON
# Builds the manual as a site in build/site. A broken link or anchor is an error.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p build/pages
for name in README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples; do
  ln -sfn "../../$name" "build/pages/$name"
done
"$1" -m mkdocs build
