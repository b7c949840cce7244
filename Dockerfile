# docker build -t isotoken .                                for NVIDIA GPUs
# docker build -t isotoken:cpu --build-arg DEVICE=cpu .     for the CPU
#
# No CUDA base image is needed: torch's wheels bring the libraries, Triton's brings ptxas, and the
# NVIDIA Container Toolkit mounts the driver.
FROM python:3.11-slim-trixie

# Triton compiles C at run time, against the Python headers that the base image has. Numba's
# threads need libgomp. The versions are not pinned, because Debian withdraws superseded ones.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home isotoken \
    && install --directory --owner isotoken --group isotoken /models /cache

ARG DEVICE=cuda
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=""
RUN case "$DEVICE" in \
        cuda) usual=https://pypi.org/simple ;; \
        cpu) usual=https://download.pytorch.org/whl/cpu ;; \
        *) echo "DEVICE must be cuda or cpu, not '$DEVICE'" >&2; exit 1 ;; \
    esac \
    && pip install --no-cache-dir --index-url "${TORCH_INDEX:-$usual}" "torch==$TORCH_VERSION"

# The other dependencies come before the source, so that an edit rebuilds only the last layer.
RUN --mount=type=bind,source=pyproject.toml,target=/src/pyproject.toml \
    python -c "import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')" \
        < /src/pyproject.toml > /tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt \
    && rm /tmp/requirements.txt

RUN --mount=type=bind,target=/src,rw pip install --no-cache-dir --no-deps /src

# With the device named, a GPU image that was given no GPU says so, where "auto" would take the CPU.
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
# The linter sees "TOKEN" in these names; none is a secret.
# hadolint ignore=DL3064
ENV ISOTOKEN_DEVICE=$DEVICE \
    ISOTOKEN_HOST=0.0.0.0 \
    ISOTOKEN_PORT=8000 \
    ISOTOKEN_CACHE_DIR=/cache/isotoken \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HOME=/models \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 10001:10001
VOLUME ["/models", "/cache"]
EXPOSE 8000

# The port opens only once the model is downloaded and loaded. Unlike urllib, http.client ignores
# any http_proxy that the container has for that download.
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s --retries=3 \
    CMD ["python", "-c", "import http.client, os, sys; server = http.client.HTTPConnection('127.0.0.1', int(os.environ['ISOTOKEN_PORT']), timeout=8); server.request('GET', '/health'); sys.exit(server.getresponse().status != 200)"]

ENTRYPOINT ["isotoken", "serve"]
