# chitu for NVIDIA GPUs. See docs/gpu.md.
# The devel image, as Triton compiles a launcher at run time, and FlashInfer its kernels.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# --build-arg EXTRAS=triton,flashinfer adds FlashInfer, and `test` what script/gpu_check.sh needs.
ARG EXTRAS=triton
WORKDIR /opt/chitu
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt --editable ".[$EXTRAS]"

EXPOSE 21002
ENTRYPOINT ["chitu", "serve", "serve.host=0.0.0.0", "serve.allowed_hosts=[localhost]"]
