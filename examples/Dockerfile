# An image that serves an exported model, without PyTorch. In the clone: docker build -f examples/Dockerfile .
FROM python:3.11 AS build
WORKDIR /source
COPY Makefile pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN make install-serve VENV=/opt/slaterank

FROM python:3.11-slim
COPY --from=build /opt/slaterank /opt/slaterank
ENV PATH=/opt/slaterank/bin:$PATH
USER 10001
EXPOSE 8000
ENTRYPOINT ["slaterank", "serve", "--host", "0.0.0.0"]
CMD ["/model", "--shortlist", "12"]
