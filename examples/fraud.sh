#!/usr/bin/env bash
# Card fraud from raw payments, on simulated data: no feature is built by hand, and a verdict takes days.
# Usage: examples/fraud.sh [BROKER], with `deepgbm` on the PATH and `make kafka` running.
set -euo pipefail
export DEEPGBM_BROKER="${1:-127.0.0.1:9092}"
work=$(mktemp -d) topic="payments-$$"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -r "$work"' EXIT

python "$(dirname "$0")/simulate_fraud.py" "$work"
deepgbm bootstrap "$work/history.csv" --label fraud --id payment --time paid_at --label-time judged_at \
    --out "$work/model"

# Payments go to one topic without their verdict. The verdicts go to the other, at the time when they were reached.
deepgbm feed "$work/payments.csv" --topic "$topic" --id payment --time paid_at \
    --labels "$topic.verdicts" --label fraud --label-time judged_at

# The model knows the first thirty days, so it starts after them. A payment waits five days for its verdict.
deepgbm run "$work/model" --events "$topic" --predictions "$topic.predictions" --start 2026-01-31 \
    --labels "$topic.verdicts" --label-wait 5d --score-window 30000 &
learner=$!
live=$(($(wc -l <"$work/payments.csv") - $(wc -l <"$work/history.csv")))
until deepgbm tail --topic "$topic.predictions" --count "$live" >/dev/null 2>&1; do kill -0 $learner; done
sleep 2 # for the verdicts that follow the last payment
kill $learner && wait $learner

echo "The live scores, of each payment's prediction on its arrival:"
deepgbm versions "$work/model" --json | grep -E '"(pr_auc|joined|unmatched)"' | tail -n 3
