# From the root of the repository:
# docker build --file docker/kubernetes/ray/Dockerfile --tag shardwire-ray .

# Ray's own image has what KubeRay's commands and probes need. Add your trainer's packages to it.
FROM rayproject/ray:2.61.0-py312
COPY --chown=ray . /tmp/source
RUN pip install --quiet --no-cache-dir "/tmp/source[ray]" && rm -rf /tmp/source
