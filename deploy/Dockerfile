# From the repository's root:
#   docker build -f deploy/Dockerfile -t deepgbm-stream:0.1.0 .
#   docker build -f deploy/Dockerfile -t deepgbm-stream:0.1.0-online --target online .
# The second has no torch. It does everything but bootstrap, backtest and demo.
FROM python:3.11-slim AS build-online
RUN pip install --no-cache-dir uv && uv venv /opt/venv
COPY . /source
ENV VIRTUAL_ENV=/opt/venv UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/source/constraints.txt
RUN uv pip install --excludes /source/deploy/offline-only.txt '/source[avro,msk,protobuf,s3]'

FROM build-online AS build-whole
RUN uv pip install --torch-backend cpu '/source[avro,msk,protobuf,s3]'

FROM python:3.11-slim AS base
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home deepgbm && install -d -o deepgbm /data
# Compiled code is for one kind of processor. This one is any x86 server with AVX2; give `generic` for ARM.
ARG CPU=x86-64-v3
ENV PATH=/opt/venv/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES=""
ENV PRECOMPILED=/opt/venv/lib/python3.11/site-packages/deepgbm/model/precompiled
USER 10001
WORKDIR /data
CMD ["deepgbm", "--help"]

FROM base AS precompile
COPY --from=build-whole --chown=10001 /opt/venv /opt/venv
COPY scripts/precompile.py /app/
RUN python /app/precompile.py

FROM base AS online
COPY --from=build-online /opt/venv /opt/venv
COPY --from=precompile --chown=0 $PRECOMPILED $PRECOMPILED

FROM base AS whole
COPY --from=build-whole /opt/venv /opt/venv
COPY --from=precompile --chown=0 $PRECOMPILED $PRECOMPILED
COPY examples/simulate.py /app/examples/
