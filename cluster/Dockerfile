# From the repository's root:  docker build -f cluster/Dockerfile -t streamconv .
# For --device cuda:           --build-arg BASE=rayproject/ray:2.61.0-py311-gpu --build-arg EXTRAS=ray,s3,gpu
ARG BASE=rayproject/ray:2.61.0-py311
FROM ${BASE}
ARG EXTRAS=ray,s3,cerebras
WORKDIR /opt/streamconv
COPY --chown=ray pyproject.toml README.md ./
COPY --chown=ray streamconv streamconv
RUN pip install --no-cache-dir ".[${EXTRAS}]"
COPY --chown=ray configs configs
COPY --chown=ray cluster/submit.sh cluster/submit.sh
