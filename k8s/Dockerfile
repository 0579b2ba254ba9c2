# From the checkout's root:
#   docker build -f k8s/Dockerfile -t verbatim:gpu .
#   docker build -f k8s/Dockerfile -t verbatim:cpu --build-arg FLAVOUR=cpu .
FROM python:3.11.13-slim-bookworm

# Triton compiles with gcc, KubeRay's health checks call wget, and k8s/pre-stop calls pgrep.
# Without libibverbs and its providers, NCCL falls back from InfiniBand or RoCE to TCP.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget procps libibverbs1 ibverbs-providers \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 verbatim

WORKDIR /app
COPY pyproject.toml constraints.txt constraints-vllm.txt ./
ARG FLAVOUR=gpu
RUN pip install --no-cache-dir --constraint constraints.txt uv \
 && if [ "$FLAVOUR" = cpu ]; then \
      set -- --torch-backend cpu --constraint constraints.txt; \
    else \
      set -- --extra vllm --constraint constraints-vllm.txt; \
    fi \
 && uv pip install --system --no-cache --compile-bytecode --requirement pyproject.toml --extra tensorboard --extra vision --extra wandb "$@"

# FlashInfer's kernels are not on PyPI. Without them, each new pod would download or compile those that it needs.
# They take several GB; KERNELS="--sm sm90a" keeps the compiled ones to one kind of GPU.
ARG KERNELS=""
RUN [ "$FLAVOUR" = cpu ] || PIP_NO_CACHE_DIR=1 flashinfer download-kernels $KERNELS

COPY . .
RUN pip install --no-cache-dir --no-deps .

# Where some clusters mount the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000:1000
WORKDIR /home/verbatim
