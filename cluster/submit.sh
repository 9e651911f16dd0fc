#!/usr/bin/env bash
# Submits a job file to the cluster at RAY_API_SERVER_ADDRESS, and succeeds only if the job did.
# `ray job submit` alone exits 0 for a job that was stopped.
#
#   cluster/submit.sh configs/NAME.yaml [flags]
set -euo pipefail
: "${1:?Give a job file below the current folder.}"
id="${STREAMCONV_JOB_ID:-streamconv-$(date +%Y%m%d-%H%M%S)-$RANDOM}"

ray job submit --submission-id "$id" --working-dir . -- python -m streamconv run "$@" || true
python - "$id" <<'PYTHON'
import sys
from ray.job_submission import JobStatus, JobSubmissionClient

status = JobSubmissionClient().get_job_status(sys.argv[1])
sys.exit(0 if status == JobStatus.SUCCEEDED else f"The job {sys.argv[1]} is {status}.")
PYTHON
