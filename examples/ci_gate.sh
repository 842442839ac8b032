#!/bin/sh
# Gate a CI job on recorded traffic: ./ci_gate.sh CAPTURE [AUDIT_OPTION]...
# Only a pass exits 0. A leak exits 1, bad input 2, an inconclusive audit 3, and a crash or a failed verification 4.
# Publish runs/gate/report.html with the job. Never publish runs/gate/private, which holds the text.
# To gate several captures in one job, give each its own OUTPUT_DIRECTORY.
set -eu
if [ "$#" -eq 0 ]; then
    echo "Usage: $0 CAPTURE [AUDIT_OPTION]..." >&2
    exit 2
fi
capture=$1
shift
output_directory=${OUTPUT_DIRECTORY:-runs/gate}

# A capture cannot measure these two channels. Replace the reasons with ones that are true of your server.
# `history` needs documents that were sent twice: record two epochs, or waive it too if none is ever sent again.
splitaudit audit --capture "$capture" --out "$output_directory" \
    --waive server_state="The server's weights are destroyed after each job." \
    --waive active="The server's code is attested." \
    "$@"
splitaudit verify "$output_directory" || exit 4
