# Copy .env.example to .env and fill it in first: see docs/docker.md.
name: threadgate

services:
  postgres:
    image: pgvector/pgvector:pg17
    environment:
      POSTGRES_USER: threadgate
      POSTGRES_DB: threadgate
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?set it in .env, which you copy from .env.example}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while it initialises, the image runs a temporary server on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, threadgate]
      interval: 2s
      retries: 30
    restart: unless-stopped

  gateway:
    build: .
    image: threadgate
    pull_policy: build
    env_file: .env
    environment:
      THREADGATE_DATABASE_URL: postgresql://threadgate@postgres/threadgate
      # Not in the URL, where some characters would need escaping.
      PGPASSWORD: *password
    volumes:
      - type: bind
        source: ${PROJECT_DIR:-./src/threadgate/demo}
        target: /app
        read_only: true
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000
    depends_on:
      postgres:
        condition: service_healthy
    init: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # Runs get 25 seconds to reach the end of a step. Docker's default would kill them after 10.
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  postgres:
