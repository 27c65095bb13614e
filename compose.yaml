# PostgreSQL and one node, with the example module. Set POSTGRES_PASSWORD and DAEMON_PASSWORD, for example in .env.
services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the superuser}
      DAEMON_PASSWORD: ${DAEMON_PASSWORD:?choose a password for the role pgjobd}
    volumes:
      - data:/var/lib/postgresql
      - ./packaging/compose.sql:/docker-entrypoint-initdb.d/pgjobd.sql:ro
    restart: unless-stopped

  pgjobd:
    build: .
    # The daemon retries its database connection. depends_on orders shutdown, when runs need the server to finish.
    depends_on: [postgres]
    environment:
      PGJOBD_DATABASE_URL: postgres://pgjobd@postgres/pgjobd
      PGPASSWORD: ${DAEMON_PASSWORD}
      PGJOBD_MODULES: /modules
    volumes:
      - ./modules/example:/modules:ro
    ports: ["127.0.0.1:8093:8093"]
    read_only: true
    cap_drop: [ALL]
    # The stop timeout must exceed the daemon's --grace period.
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  data:
