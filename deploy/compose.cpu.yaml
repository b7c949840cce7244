# docker compose -f compose.yaml -f compose.cpu.yaml up --build
services:
  isotoken:
    build:
      args:
        DEVICE: cpu
    deploy: !reset null
