# From the repository's root: docker build -f deploy/Dockerfile -t ax-substrate:0.1.0 .
FROM python:3.11-slim-trixie

# Debian's runsc is the fallback, and wakes the actors of release 0.1.0. See "Upgrades" in docs/reference/deploy.md.
RUN apt-get update && apt-get install --yes --no-install-recommends runsc util-linux && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source pip install --no-cache-dir /source
RUN useradd --create-home --uid 1000 ax && install -d -o ax -g ax /var/lib/ax

USER 1000:1000
WORKDIR /home/ax
ENV AX_HOME=/var/lib/ax/home AX_CACHE=/var/lib/ax/cache
RUN ax setup && rm -rf "$AX_CACHE/conda"

# Actors' files are overlays, whose upper folder cannot be on the container's own overlay.
VOLUME /var/lib/ax
EXPOSE 8080 8001 8002 8003 9464
CMD ["ax", "up"]
