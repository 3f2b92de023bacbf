# JUPYTER_TOKEN=... docker compose up --build --scale worker=4
#
# A scheduler runs any code that it is sent, so ports are published on loopback only.
x-service: &service
  build: .
  init: true
  volumes:
    - data:/data

services:
  scheduler:
    <<: *service
    command: dask scheduler --host 0.0.0.0 --port 8786 --dashboard-address 0.0.0.0:8787
    ports:
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787

  worker:
    <<: *service
    command: dask worker tcp://scheduler:8786 --nthreads 2 --memory-limit 4GB --no-dashboard
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: 2

  jupyter:
    <<: *service
    command: jupyter lab --ip 0.0.0.0 --port 8888 --no-browser
    depends_on: [scheduler]
    environment:
      JUPYTER_TOKEN: ${JUPYTER_TOKEN:?set JUPYTER_TOKEN to a secret of your own}
      DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
    ports:
      - 127.0.0.1:8888:8888

volumes:
  data:
