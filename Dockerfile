FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
RUN python -m venv /opt/longplay \
 && /opt/longplay/bin/pip install --no-cache-dir --constraint requirements.lock ".[avro,protobuf]"

FROM python:3.12-slim
COPY --from=build /opt/longplay /opt/longplay
RUN useradd --uid 10001 --create-home --home-dir /var/lib/longplay longplay
USER 10001
WORKDIR /var/lib/longplay
# The installed package is read-only, so compiled code is cached beside the state.
ENV PATH=/opt/longplay/bin:$PATH NUMBA_CACHE_DIR=/var/lib/longplay/compiled
ENTRYPOINT ["longplay"]
CMD ["worker"]
