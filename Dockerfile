ARG PYTHON_VERSION=3.14

FROM python:${PYTHON_VERSION}-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /build
COPY pyproject.toml uv.lock README.md ./
COPY migrations migrations
COPY src src
RUN uv export --quiet --locked --no-dev --no-emit-project --output-file dist/requirements.txt \
    && uv build --quiet --wheel

FROM python:${PYTHON_VERSION}-slim
# Dependencies have a layer of their own, which a change to the source does not rebuild.
COPY --from=build /build/dist/requirements.txt /opt/threadgate/
RUN pip install --no-cache-dir --require-hashes --requirement /opt/threadgate/requirements.txt
COPY --from=build /build/dist/*.whl /opt/threadgate/
RUN pip install --no-cache-dir --no-deps /opt/threadgate/*.whl \
    && useradd --uid 10001 --user-group --create-home threadgate

# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
# The folder of langgraph.json: mount it here, or copy it in an image built on this one.
WORKDIR /app
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["threadgate", "serve", "--host", "0.0.0.0", "--port", "8000"]
