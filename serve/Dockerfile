# This image has not been built or run yet. From the repository's root:
#   docker build -f serve/Dockerfile -t jaxinfer .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v jaxinfer:/cache jaxinfer HuggingFaceTB/SmolLM2-135M-Instruct
# Pass --build-arg EXTRAS='[cuda13]' for CUDA 13, or EXTRAS= for the CPU alone.

FROM python:3.12 AS build
ARG EXTRAS=[cuda12]
COPY pyproject.toml CMakeLists.txt README.md /source/
COPY jaxinfer /source/jaxinfer
RUN python -m venv /opt/jaxinfer && /opt/jaxinfer/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.12-slim
COPY --from=build /opt/jaxinfer /opt/jaxinfer
RUN useradd --create-home jaxinfer && install --directory --owner jaxinfer /cache
USER jaxinfer
ENV JAXINFER_CACHE_DIR=/cache/jaxinfer HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["/opt/jaxinfer/bin/jaxinfer", "serve", "--host", "0.0.0.0"]
