#!/usr/bin/env bash
# The chance of a purchase at an offered price, on simulated data in which customers come to pay less.
# Usage: examples/prices.sh [BROKER], with `deepgbm` on the PATH and `make kafka` running.
set -euo pipefail
export DEEPGBM_BROKER="${1:-127.0.0.1:9092}"
work=$(mktemp -d) topic="offers-$$"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -r "$work"' EXIT

python "$(dirname "$0")/simulate.py" prices "$work"
deepgbm bootstrap "$work/history.csv" --label bought --id offer --out "$work/model"
deepgbm feed "$work/live.csv" --topic "$topic" --id offer

deepgbm run "$work/model" --events "$topic" --predictions "$topic.predictions" &
learner=$!
until deepgbm tail --topic "$topic.predictions" --count 30000 >/dev/null 2>&1; do kill -0 $learner; done
kill $learner && wait $learner

# A family's even chance was at a price of 50, and is now at 35.
printf 'offer,segment,price\nat 35,family,35\nat 50,family,50\n' >"$work/offers.csv"
echo "The snapshot:" && deepgbm predict "$work/model" "$work/offers.csv" --version 1
echo "The learning model:" && deepgbm predict "$work/model" "$work/offers.csv"
