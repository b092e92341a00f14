#!/usr/bin/env bash
# Click prediction with late labels, on simulated data: a click comes minutes after its impression, or never.
# Usage: examples/clicks.sh [BROKER], with `deepgbm` on the PATH and `make kafka` running.
set -euo pipefail
export DEEPGBM_BROKER="${1:-127.0.0.1:9092}"
work=$(mktemp -d) topic="impressions-$$"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -r "$work"' EXIT

python "$(dirname "$0")/simulate.py" clicks "$work"
deepgbm bootstrap "$work/history.csv" --label clicked --id impression --ignore shown_at --ignore clicked_at \
    --out "$work/model"

# Impressions go to one topic without their label. Only the clicks go to the other, at the time of the click.
deepgbm feed "$work/live.csv" --topic "$topic" --id impression --time shown_at \
    --labels "$topic.clicks" --label clicked --label-time clicked_at

# An impression with no click after ten minutes is learned as a 0.
deepgbm run "$work/model" --events "$topic" --predictions "$topic.predictions" \
    --labels "$topic.clicks" --label-wait 600 --default-label 0 --lateness 0.5 &
learner=$!
until deepgbm tail --topic "$topic.predictions" --count 30000 >"$work/predictions" 2>/dev/null; do kill -0 $learner; done
sleep 2 # the last waits end once the topics have been quiet for --lateness
kill $learner && wait $learner

echo "The last predictions:" && tail -n 3 "$work/predictions"
echo "The impressions of the last ten minutes are still waiting, inside the version:"
deepgbm versions "$work/model" --json | grep -E '"(events_learned|events_waiting|joined|defaulted)"' | tail -n 4
