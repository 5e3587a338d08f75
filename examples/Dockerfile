# Two images. In the clone:
#   docker build -f examples/Dockerfile -t slaterank .                        serves, without PyTorch
#   docker build -f examples/Dockerfile -t slaterank-daily --target daily .   runs `daily` and every other command
# The server listens on all addresses, so it starts only with a key: docker run -e SLATERANK_API_KEY ...
FROM python:3.11 AS source
WORKDIR /source
COPY Makefile pyproject.toml constraints.txt README.md LICENSE ./
COPY src src

FROM source AS daily
RUN pip install --no-cache-dir --constraint constraints.txt ".[redis]"
USER 10001
ENTRYPOINT ["slaterank"]

FROM source AS build
RUN make install-serve VENV=/opt/slaterank

FROM python:3.11-slim
COPY --from=build /opt/slaterank /opt/slaterank
ENV PATH=/opt/slaterank/bin:$PATH
RUN install -d -o 10001 /journal
VOLUME /journal
USER 10001
EXPOSE 8000
ENTRYPOINT ["slaterank", "serve", "--host", "0.0.0.0", "--journal", "/journal"]
CMD ["/deployment"]
