FROM ax.internal/base
USER root
ARG PIP_INDEX_URL PIP_TRUSTED_HOST PACKAGES
RUN python3 -m pip install --no-cache-dir --disable-pip-version-check --root-user-action ignore $PACKAGES
COPY sandbox/*.py /opt/ax/interpreter/
USER user
WORKDIR /home/user
