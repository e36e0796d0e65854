# fedprompt for a server or a site without a GPU. docs/service.md says how to run it.
FROM python:3.11-slim AS build
COPY . /source
# uv can ask for torch's CPU build. The usual one brings gigabytes of CUDA.
RUN python -m venv /opt/venv && pip install uv \
 && uv pip install --python /opt/venv --compile-bytecode --torch-backend cpu '/source[flower]'

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 1000 --create-home --home-dir /state fedprompt
# The caches and weights go under HOME. torch asks for a user's name, which one given by `--user` lacks.
ENV PATH=/opt/venv/bin:$PATH HOME=/state USER=fedprompt PYTHONUNBUFFERED=1
USER 1000
WORKDIR /state
EXPOSE 9092
ENTRYPOINT ["fedprompt"]
CMD ["--help"]
