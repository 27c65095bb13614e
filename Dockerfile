# The v8 crate downloads its library from GitHub during the build. aws-lc-sys needs this image's C compiler.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY . .
RUN cargo build --locked --release && strip target/release/pgjobd

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin pgjobd
COPY --from=build /build/target/release/pgjobd /usr/bin/pgjobd
USER 10001:10001
ENV PGJOBD_ADMIN_ADDR=0.0.0.0:8093
EXPOSE 8093
ENTRYPOINT ["pgjobd"]
CMD ["serve"]
