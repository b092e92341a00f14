#!/usr/bin/env bash
# Offers one of six shipping fees, for the most revenue, and learns from the purchases of simulated customers.
# Usage: examples/shipping_fee.sh [BROKER [CHART [REQUESTS]]], with `deepgbm` on the PATH and `make kafka` running.
set -euo pipefail
export DEEPGBM_BROKER="${1:-127.0.0.1:9092}" PYTHONPATH="$(dirname "$0")/.."
work=$(mktemp -d) topic="offers-$$" port=$((20000 + $$ % 10000))
revenue="prediction * (0.25 * basket + fee)"
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$work"' EXIT

python -m examples.callers prices --log "$work/log.parquet"
deepgbm bootstrap "$work/log.parquet" --label label --out "$work/model" --candidate fee

# The server logs what it chooses. Only purchases are reported, so a silence of four seconds is learned as a 0.
python -c 'import sys; from deepgbm.stream import Producer; [Producer(sys.argv[1], t).close() for t in sys.argv[2:]]' \
    "$DEEPGBM_BROKER" "$topic" "$topic.purchases"
late=(--labels "$topic.purchases" --label-wait 4 --default-label 0 --lateness 0.5)
deepgbm run "$work/model" --events "$topic" "${late[@]}" --no-publish &
learner=$!
deepgbm serve "$work/model" --port $port --value "$revenue" --events "$topic" --outbox-dir "$work/outbox" &
server=$!
until curl -sf "127.0.0.1:$port/readyz" >/dev/null && deepgbm status "$work/model" | grep -c running, >/dev/null; do
    kill -0 $learner $server && sleep 0.5
done

python -m examples.callers prices --port $port --broker "$DEEPGBM_BROKER" --labels "$topic.purchases" \
    --rate 300 --chart "${2:-shipping_fee.svg}" ${3:+--requests "$3"}
sleep 5 # until the last waits end
kill $learner && wait $learner
deepgbm status "$work/model"

echo "Would the first model have done as well, without learning?"
deepgbm evaluate "$work/model@1" "topic:$topic" "${late[@]}" --value "$revenue"
