# A task in the style of SWE-bench: a real project at a fixed version, installed, with one bug in it.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates gcc git libc6-dev python3-dev python3-pip sudo \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --shell /bin/bash nonroot \
    && echo 'nonroot ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/nonroot

USER nonroot
WORKDIR /testbed
ARG REPOSITORY=https://github.com/pallets/markupsafe
RUN git -c advice.detachedHead=false clone --quiet --depth 1 --branch 3.0.2 "$REPOSITORY" .

# For a package index of your own.
ARG PIP_INDEX_URL PIP_TRUSTED_HOST
RUN python3 -m pip install --user --break-system-packages --no-cache-dir --no-compile --editable . pytest \
    && python3 -c 'import markupsafe._speedups'

# The bug: the pure Python fallback no longer escapes quotes.
RUN <<END
set -e
sed -i '/&#3[49];/d' src/markupsafe/_native.py
git -c user.name=task -c user.email= commit --quiet --all --message 'Set the task'
python3 -m pytest --quiet | grep failed,
END
