#!/usr/bin/env bash
# From three raw topics to decisions, on simulated data: an offer has only ids, and views and products say the rest.
# Usage: examples/shop.sh [BROKER], with `deepgbm` on the PATH and `make kafka` running.
set -euo pipefail
export DEEPGBM_BROKER="${1:-127.0.0.1:9092}"
work=$(mktemp -d) shop="shop-$$"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -r "$work"' EXIT

# The three topics, as a shop would have them.
python "$(dirname "$0")/simulate_shop.py" "$work"
for name in offers views products; do
    deepgbm feed "$work/$name.csv" --topic "$shop.$name" --time at --table-times
done
topics=(--events "$shop.offers" --related "views=$shop.views" --related "products=$shop.products")

# The first half becomes three tables, in which the bootstrap finds the keys and the features.
deepgbm capture "${topics[@]}" --rows 15000 --out "$work/shop.parquet"
deepgbm bootstrap "$work/shop.parquet" --label bought --id offer --time at --out "$work/model" \
    --related "views=$work/shop.views.parquet" --related "products=$work/shop.products.parquet"

# The learner goes on where the tables end. It flags the likeliest tenth of the offers, and says why.
deepgbm run "$work/model" "${topics[@]}" --predictions "$shop.decisions" --alert-rate 0.1 --explain 2 \
    --score-window 15000 &
learner=$!
decided() { deepgbm tail --topic "$shop.decisions" --count 15000 --idle-seconds 5 2>/dev/null | tee "$work/decisions" | wc -l; }
until (($(decided) == 15000)); do kill -0 $learner; done
kill $learner && wait $learner

echo "The last offer that was flagged:" && grep '"decision":true' "$work/decisions" | tail -n 1
deepgbm status "$work/model"
echo "The live score:" && deepgbm versions "$work/model" --json | grep '"auc"' | tail -n 1
