# From the root of the repository: docker build --file docker/Dockerfile --tag shardwire .

# Any image with glibc, a shell, and a python3 of 3.11 or newer with venv and its headers.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# A comma list, which may be empty.
ARG EXTRAS=s3,tables
COPY LICENSE README.md hatch_build.py pyproject.toml /source/
COPY client /source/client
COPY core /source/core
COPY protos /source/protos
COPY server /source/server
# Both secrets are optional: a pip.conf for another index, and the certificates that it needs.
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=pip-cert,target=/run/secrets/pip-cert \
    if [ -s /run/secrets/pip-cert ]; then export PIP_CERT=/run/secrets/pip-cert; fi \
    && python3 -m venv /opt/pip \
    && python3 -m venv --without-pip /opt/shardwire \
    && /opt/pip/bin/pip --python /opt/shardwire/bin/python install \
        --quiet --no-cache-dir --disable-pip-version-check "/source${EXTRAS:+[$EXTRAS]}" \
    && cd /opt/shardwire/lib/python3*/site-packages \
    && rm -rf pyarrow/include pyarrow/src pyarrow/tests

FROM ${BASE}
LABEL org.opencontainers.image.title="shardwire" \
      org.opencontainers.image.licenses="Apache-2.0"
# A new named volume takes its owner from the folder that it covers.
RUN echo 'shardwire:x:10001:10001::/home/shardwire:/usr/sbin/nologin' >> /etc/passwd \
    && echo 'shardwire:x:10001:' >> /etc/group \
    && install -d -o 10001 -g 10001 /data /home/shardwire /var/cache/shardwire
COPY --from=build /opt/shardwire /opt/shardwire
# It listens beyond loopback, so it starts only with a token, a client CA or --allow-anonymous.
# The health port has no TLS, so the check below works however the server is secured.
ENV PATH=/opt/shardwire/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    SHARDWIRE_HOST=0.0.0.0 \
    SHARDWIRE_DIRECT_PORT=7471 \
    SHARDWIRE_HEALTH_PORT=7472 \
    SHARDWIRE_METRICS_PORT=9470 \
    SHARDWIRE_CACHE_DIR=/var/cache/shardwire
# Numeric, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /data
VOLUME /var/cache/shardwire
EXPOSE 7470 7471 7472 9470
# A first start may have to index every file. The period ends with the first success.
HEALTHCHECK --interval=10s --timeout=15s --start-period=30m CMD ["shardwire", "health"]
ENTRYPOINT ["shardwire"]
CMD ["serve"]
