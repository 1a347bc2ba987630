FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
RUN python -m venv /opt/longplay \
 && /opt/longplay/bin/pip install --no-cache-dir --constraint requirements.lock ".[avro,protobuf]"

FROM python:3.12-slim
COPY --from=build /opt/longplay /opt/longplay
RUN useradd --uid 10001 --create-home --home-dir /var/lib/longplay longplay \
 && install --directory --owner longplay /var/cache/longplay
USER 10001
WORKDIR /var/lib/longplay
# Compiled code is cached for one kind of processor, so it is compiled for any.
ENV PATH=/opt/longplay/bin:$PATH NUMBA_CACHE_DIR=/var/cache/longplay NUMBA_CPU_NAME=generic
RUN python -m longplay.cli.compiling
ENTRYPOINT ["longplay"]
CMD ["worker"]
