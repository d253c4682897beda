FROM debian:bookworm-slim
ENV PATH=/opt/project/bin:$PATH
WORKDIR /app
COPY leap.py .
RUN mkdir -p /opt/project/bin \
    && printf '#!/bin/sh\nexec python3 -B "$@"\n' > /opt/project/bin/py \
    && chmod +x /opt/project/bin/py \
    && python3 -c 'import leap'
