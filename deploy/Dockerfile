# From the repository's root:  docker build -f deploy/Dockerfile -t paddock .
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS runtime
ARG DEBIAN_FRONTEND=noninteractive
# As process 1, Python would ignore a SIGTERM that comes during a download; under tini it does not.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home paddock \
    && install -d -o paddock -g paddock /cache

FROM runtime AS build
ARG DEBIAN_FRONTEND=noninteractive
# A wheel for CPython 3.11 in the build context. Without one, the kernels are compiled here.
ARG WHEEL=
# Separated by commas, such as gateway,ray.
ARG EXTRAS=gateway,otel
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends python3-venv \
        $([ -n "${WHEEL}" ] || echo g++ make python3-dev)
COPY . /source
RUN python3 -m venv /opt/paddock \
    && /opt/paddock/bin/pip install --quiet --no-cache-dir "/source/${WHEEL}${EXTRAS:+[${EXTRAS}]}"

FROM runtime
COPY --from=build /opt/paddock /opt/paddock
# A published port needs every address, so `serve` wants PADDOCK_API_KEY or --allow-anonymous.
ENV PATH=/opt/paddock/bin:/usr/local/bin:/usr/bin:/bin HF_HOME=/cache PADDOCK_HOST=0.0.0.0
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000 50051
ENTRYPOINT ["tini", "--", "paddock"]
CMD ["--help"]
