# One image serves the scheduler, the workers and Jupyter, so that their versions agree.
FROM python:3.12-slim

WORKDIR /opt/slabwise
COPY pyproject.toml README.md LICENSE ./
COPY src ./src
RUN pip install --no-cache-dir ".[all]" "dask[diagnostics]"
COPY graphs ./graphs

RUN useradd --create-home slabwise && mkdir /data && chown slabwise /data
USER slabwise
WORKDIR /data
# Temporary stores go to the volume, where the workers can see them.
ENV TMPDIR=/data
CMD ["slabwise", "--help"]
