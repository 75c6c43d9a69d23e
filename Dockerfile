# One image for every command: `docker run IMAGE agent …` or `docker run IMAGE collector …`.
FROM python:3.15-slim AS build
COPY . /source
RUN python -m venv /opt/edgesketch && /opt/edgesketch/bin/pip install --no-cache-dir '/source[postgresql,modbus,sparkplug,workbook]'

FROM python:3.15-slim
COPY --from=build /opt/edgesketch /opt/edgesketch
RUN useradd --system --groups dialout edgesketch && install -d -o edgesketch -m 700 /var/lib/edgesketch
USER edgesketch
ENV PATH=/opt/edgesketch/bin:$PATH STATE_DIRECTORY=/var/lib/edgesketch
WORKDIR /var/lib/edgesketch
VOLUME /var/lib/edgesketch
ENTRYPOINT ["edgesketch"]
