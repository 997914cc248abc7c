# From the top of the checkout: docker build --file deploy/Dockerfile --tag bulkhead-kube:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package bulkhead-kube

FROM debian:bookworm-slim
COPY --from=build /source/target/release/bulkhead-kube /usr/bin/
ENTRYPOINT ["bulkhead-kube"]
