# Servers for development. To test or benchmark on them:
#   export TEST_POSTGRES_URL=postgresql://postgres:postgres@127.0.0.1:5432/postgres
#   export TEST_REDIS_URL=redis://127.0.0.1:6379/0
services:
  postgres:
    image: postgres:16
    environment:
      POSTGRES_PASSWORD: postgres
    ports:
      - "127.0.0.1:5432:5432"
    healthcheck:
      # Over TCP, because the image first runs a set-up server that listens on a socket only.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "postgres"]
      interval: 2s
      timeout: 3s
      retries: 30
  redis:
    image: redis:7
    ports:
      - "127.0.0.1:6379:6379"
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s
      timeout: 3s
      retries: 30
