#!/usr/bin/env bash
# The units that a product will sell in a day, on simulated data. It needs no Kafka.
# Usage: examples/demand.sh, with `deepgbm` on the PATH.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

python "$(dirname "$0")/simulate.py" demand "$work"
deepgbm bootstrap "$work/history.csv" --label units --time day --exposure open_hours --monotone discount=up \
    --out "$work/model"

cat >"$work/plan.csv" <<END
day,product,price,discount,open_hours
2026-02-24,p3,9.5,0,8
2026-02-24,p3,9.5,20,8
2026-02-24,p3,9.5,40,8
2026-02-24,p3,9.5,40,4
END
deepgbm predict "$work/model" "$work/plan.csv" --quantiles 0.95
