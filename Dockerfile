# The image of every pod in helm/. It has never been built: see docs/cluster.md.
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

# vLLM's own builds of itself, torch and transformers stay as they are. Dagster takes the tested version.
RUN --mount=type=bind,target=/source,rw \
    { python3 -m pip list --format=freeze | grep -E '^(vllm|torch|transformers)=='; \
      grep '^dagster' /source/constraints.txt; } >/tmp/constraints.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/constraints.txt '/source[cluster,vllm]' \
    && python3 -c 'import dagster_k8s, dagster_postgres, hs_assets.definitions, s3fs' \
    && install -d -o 1000 -g 1000 /hs-assets/home

# vLLM's image has no bytecode, and a pod cannot write any, so every process would compile all that it imports.
RUN python3 -c 'import compileall, site; [compileall.compile_dir(path, quiet=2, workers=0) for path in site.getsitepackages()]'

USER 1000:1000
ENV USER=hs-assets HOME=/hs-assets/home
# CUDA's images say `all`, which shows a pod that asked for no GPU those of every other. The device plugin sets its own.
ENV NVIDIA_VISIBLE_DEVICES=void
WORKDIR /hs-assets/home
# Dagster gives a Job's whole command as its arguments.
ENTRYPOINT []
CMD ["hs-assets", "--help"]
