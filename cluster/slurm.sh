#!/usr/bin/env bash
# sbatch cluster/slurm.sh configs/NAME.yaml [flags], from a folder that every node mounts.
# A job that is pre-empted is queued again, and carries on.
#SBATCH --job-name=streamconv
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --time=02:00:00
set -euo pipefail
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
succeeded=$PWD/.streamconv-$SLURM_JOB_ID
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=300

# symmetric-run exits 0 even if Ray does not start, so the job leaves its own proof.
# It ends every Ray process on its nodes, which is why they are exclusive.
srun ray symmetric-run --address "$head:6379" --min-nodes "$SLURM_JOB_NUM_NODES" -- \
  bash -c 'python -m streamconv run "$@" --ray auto && touch "$0"' "$succeeded" "$@"
rm "$succeeded"
