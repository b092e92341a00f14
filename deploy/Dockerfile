# From the repository's root: docker build -f deploy/Dockerfile -t deepgbm-stream:0.1.0 .
FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv && uv venv /opt/venv
COPY . /source
RUN VIRTUAL_ENV=/opt/venv uv pip install --no-cache --compile-bytecode --torch-backend cpu \
    --constraint /source/constraints.txt '/source[avro,protobuf,s3]'

FROM python:3.11-slim
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home deepgbm && install -d -o deepgbm /data
COPY --from=build /opt/venv /opt/venv
COPY examples/simulate.py /app/examples/
ENV PATH=/opt/venv/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
USER 10001
WORKDIR /data
CMD ["deepgbm", "--help"]
