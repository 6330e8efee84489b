# The CPU build. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t hybrid .
#   docker run -p 127.0.0.1:8080:8080 -e HYBRID_API_KEY -v hybrid:/data hybrid qwen3.5:4b

FROM python:3.12-bookworm AS build
COPY . /src
RUN python -m venv /opt/hybrid \
 && HYBRID_REQUIRE_NATIVE=1 /opt/hybrid/bin/pip install --no-cache-dir /src

FROM python:3.12-slim-bookworm
RUN useradd --uid 10001 --home-dir /data hybrid && install -d -o hybrid -g hybrid /data
COPY --from=build /opt/hybrid /opt/hybrid
ENV PATH=/opt/hybrid/bin:$PATH HYBRID_HOME=/data/hybrid HF_HOME=/data/huggingface
USER 10001:10001
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=30s \
  CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health/live'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["hybrid", "serve", "run", "--host", "0.0.0.0", "--log-format", "json"]
CMD ["demo"]
