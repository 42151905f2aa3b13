# From the root of the repository: docker build -f deploy/Dockerfile -t mcp-audit:0.1.0 .
FROM python:3.15-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY addons addons
COPY src src
RUN UV_PROJECT_ENVIRONMENT=/opt/mcp-audit uv sync --locked --no-dev --no-editable --extra otel --compile-bytecode

FROM python:3.15-slim
COPY --from=build /opt/mcp-audit /opt/mcp-audit
RUN useradd --uid 10001 --create-home --home-dir /data audit
ENV PATH=/opt/mcp-audit/bin:$PATH HOME=/data
USER 10001
WORKDIR /data
EXPOSE 8080 9464
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/health', timeout=5)"]
# The server's URL and any further options follow.
ENTRYPOINT ["mcp-audit", "proxy", "--host", "0.0.0.0", "--port", "8080", "--metrics", "0.0.0.0:9464", "--log", "json"]
