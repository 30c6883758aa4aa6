#!/bin/sh
# run-critest containerd|cri ARGUMENT...
#
# Runs critest on a node, against containerd itself or through the CRI proxy, and prints its report.
set -eu
endpoint=unix:///run/critest/${1:?}.sock
shift
report=$(mktemp)
trap 'rm "$report"' EXIT

# The report says which cases failed. If there is none, this script fails.
with-containerd critest critest -runtime-endpoint "$endpoint" -image-endpoint "$endpoint" \
    -ginkgo.no-color -ginkgo.json-report "$report" "$@" >&2 || true
test -s "$report"
cat "$report"
