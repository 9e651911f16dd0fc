#!/usr/bin/env bash
# Starts a Ray cluster that only this machine can reach, submits a job file to it, and ends it.
#
#   cluster/local.sh configs/smollm2-megatron.yaml --destination "$PWD/out"
set -euo pipefail
scratch=$(mktemp -d /tmp/ray.XXXXXX)
free_port() { python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }
dashboard=$(free_port)

# With this file in its home, the head does not ask cloud metadata addresses for its provider.
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
export RAY_TMPDIR=$scratch RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
export RAY_AUTH_MODE=token RAY_API_SERVER_ADDRESS=http://127.0.0.1:$dashboard
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}

set -m # a process group of its own, so that ending it leaves other clusters alone
HOME=$scratch ray start --head --block --node-ip-address=127.0.0.1 --port="$(free_port)" --disable-usage-stats \
  --dashboard-host=127.0.0.1 --dashboard-port="$dashboard" --dashboard-agent-listen-port="$(free_port)" \
  --ray-client-server-port="$(free_port)" --object-store-memory=200000000 > "$scratch/head.log" 2>&1 &
head=$!
set +m
trap 'kill "$head" 2>/dev/null; wait "$head" || true; kill -KILL -- "-$head" 2>/dev/null || true; rm -rf "$scratch"' EXIT

until grep -q "Ray runtime started" "$scratch/head.log"; do
  kill -0 "$head" 2>/dev/null || { cat "$scratch/head.log"; exit 1; }
  sleep 0.5
done
"$(dirname "$0")/submit.sh" "$@"
