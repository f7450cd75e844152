# docker compose up              Redis, a CPU worker and the side jobs
# docker compose up worker-gpu   Redis and a GPU worker
name: inferq

x-worker: &worker
  environment:
    INFERQ_REDIS: redis://redis:6379
    INFERQ_MODEL: ${INFERQ_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    INFERQ_ADAPTER_DIR: /adapters
    INFERQ_WEBHOOK_HOSTS:
    INFERQ_WEBHOOK_SECRET:
    HF_TOKEN:
  volumes:
    - models:/models
    - ./adapters:/adapters:ro
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 15s

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30
    restart: unless-stopped

  worker:
    <<: *worker
    build: &cpu-image
      context: .
      dockerfile: ops/Dockerfile
      target: cpu
      args:
        # pip's index for torch's CPU build makes the image several gigabytes smaller.
        TORCH_INDEX: ${TORCH_INDEX:-}

  jobs:
    <<: *worker
    build: *cpu-image
    command: [jobs]

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    command: [worker, --device, cuda, --gpu-lease-dir, /models/gpu-leases]
    build:
      context: .
      dockerfile: ops/Dockerfile
      target: gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  models:
  redis:
