# From the top of the repository: docker build --file deploy/Dockerfile --tag cgwarden:0.1.0 .
FROM rust:1.95 AS build
WORKDIR /src
COPY . .
ENV CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS=-Ctarget-feature=+crt-static
RUN cargo build --locked --release --target x86_64-unknown-linux-gnu

FROM scratch
COPY --from=build /src/target/x86_64-unknown-linux-gnu/release/cgwarden /usr/local/bin/cgwarden
ENTRYPOINT ["/usr/local/bin/cgwarden"]
CMD ["run"]
