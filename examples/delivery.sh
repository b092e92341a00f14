#!/usr/bin/env bash
# A delivery time that nine orders in ten will meet, on simulated data in which roadworks slow the vans.
# Usage: examples/delivery.sh [BROKER], with `deepgbm` on the PATH and `make kafka` running.
set -euo pipefail
export DEEPGBM_BROKER="${1:-127.0.0.1:9092}"
work=$(mktemp -d) topic="deliveries-$$"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -r "$work"' EXIT
columns=(--id order --time ordered_at --label minutes --label-time delivered_at)

python "$(dirname "$0")/simulate.py" deliveries "$work"
deepgbm bootstrap "$work/history.csv" "${columns[@]}" --out "$work/model"
deepgbm feed "$work/live.csv" "${columns[@]}" --topic "$topic" --labels "$topic.done"

deepgbm run "$work/model" --events "$topic" --labels "$topic.done" --label-wait 4h \
    --predictions "$topic.promises" --quantiles 0.9 &
learner=$!
until deepgbm tail --topic "$topic.promises" --count 30000 >"$work/promises" 2>/dev/null; do kill -0 $learner; done
kill $learner && wait $learner

tail -n 3 "$work/promises"
deepgbm status "$work/model"
