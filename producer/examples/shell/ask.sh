#!/usr/bin/env bash
set -euo pipefail
redis() { redis-cli -u "${INFERQ_REDIS:-redis://localhost:6379}" --no-auth-warning -e "$@"; }
prefix="inferq:{${INFERQ_QUEUE:-default}}:"
id="shell-$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')"

request=$(jq -cn --arg id "$id" --arg text "$*" '{id: $id, messages: [{role: "user", content: $text}]}')
redis XADD "${prefix}requests" '*' json "$request" >/dev/null
trap 'redis SET "${prefix}cancel:$id" 1 EX 86400 >/dev/null; exit 130' INT TERM

seq=0
while true; do
    # After a failure, the next read goes on from the same event.
    reply=$(redis XREAD BLOCK 1000 STREAMS "${prefix}events:$id" "0-$seq") || { sleep 1; continue; }
    events=$(grep '^{' <<<"$reply") || continue
    jq -j 'select(.type == "token" and .part == "content") | .text' <<<"$events"
    last=$(tail -n 1 <<<"$events")
    seq=$(jq .seq <<<"$last")
    case $(jq -r .type <<<"$last") in
        done) echo; exit 0 ;;
        error) jq -r .message <<<"$last" >&2; exit 1 ;;
    esac
done
