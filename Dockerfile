FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package bulkhead && scripts/package target/release /package

FROM debian:bookworm-slim
COPY --from=build /package /package
RUN apt-get update \
    && apt-get install --yes --no-install-recommends /package/*.deb busybox conntrack iproute2 nftables qemu-system-x86 \
    && rm -r /package /var/lib/apt/lists/*
COPY packaging/entrypoint /entrypoint
VOLUME /var/lib/bulkhead
ENTRYPOINT ["/entrypoint"]
