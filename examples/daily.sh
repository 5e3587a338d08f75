#!/usr/bin/env bash
# The daily job of docs/launch.md: join, train, gate, swap. Run it in the folder that holds config.yaml.
#
#     daily.sh 2026-03-02 [further flags for `slaterank join`]
#
# Give the last day whose windows have closed. After a crash, run it again with the same day.
# It exits with 3 if the new model is worse, and with 4 if the gate needs more days.
# Exit 0 follows a swap, the first day, or a day that was done already.
set -euo pipefail
day=$1
shift
[ -e "logs/$day" ] && exit 0
yesterday=$(TZ=UTC+24 date +%F)
if [[ ! $day < $yesterday ]]; then
    echo "The pages of $day can still get orders. Give a day before $yesterday." >&2
    exit 2
fi
mkdir -p logs unjudged

# A new model learns from logs/, and is judged on unjudged/, which it has never seen.
slaterank join "served/$day" --event click=events/click --event order=events/order \
    --window click=30m --window order=24h --config config.yaml --out "unjudged/$day" "$@"

verdict=0
if [ -n "$(ls logs)" ]; then
    slaterank train config.yaml --set data.train=logs --from trained/live --out "trained/$day" --resume
    slaterank evaluate "trained/$day" unjudged --baseline trained/live --policy policy.yaml \
        --fail-if-worse --report "reports/$day.html" || verdict=$?
    case $verdict in
    0)
        slaterank export "trained/$day" --out "models/$day" --int8
        ln -sfn "$day" trained/live
        ln -sfn "$day" models/live
        ;;
    3) ;;
    *) exit "$verdict" ;; # the unjudged days stay, and tomorrow's is added to them
    esac
fi
mv unjudged/* logs/
exit "$verdict"
