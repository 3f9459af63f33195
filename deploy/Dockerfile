# From the project's root: docker build -f deploy/Dockerfile -t kinesis-vcr .

FROM python:3.15-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY properties properties
COPY src src
RUN python -m venv /opt/scopely/kinesis-vcr \
    && /opt/scopely/kinesis-vcr/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.15-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-25-jre-headless tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --shell /usr/sbin/nologin kinesis-vcr \
    && chmod 1777 /tmp
COPY --from=build /opt/scopely/kinesis-vcr /opt/scopely/kinesis-vcr
ENV PATH=/opt/scopely/kinesis-vcr/bin:$PATH
USER 10001
WORKDIR /home/kinesis-vcr
# The only directory that the recorder writes to, so the root file system can be read-only. ECS gives a mounted volume
# the mode that this path has in the image, hence the chmod above.
VOLUME ["/tmp"]
ENTRYPOINT ["tini", "--", "kinesis-vcr"]
CMD ["record"]
