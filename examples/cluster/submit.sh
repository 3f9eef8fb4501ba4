#!/usr/bin/env bash
# Trains as a Ray job. Run it in the project's folder, which Ray copies to every node.
#   bash submit.sh http://HEAD:8265 run.toml /shared/runs/first [more flags]
set -euo pipefail
ray job submit --address "$1" --working-dir . -- treadle train "$2" --out "$3" "${@:4}"
