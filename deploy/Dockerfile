# From the top of the repository:
#   docker buildx build --platform linux/amd64,linux/arm64 --file deploy/Dockerfile --tag cgwarden:0.1.0 .
# The compiler runs on the builder's own architecture, so nothing is emulated.
FROM --platform=$BUILDPLATFORM rust:1.95 AS build
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN set -eu; \
    case "${TARGETARCH:-$(dpkg --print-architecture)}" in \
        amd64) cpu=x86_64 tools=crossbuild-essential-amd64 ;; \
        arm64) cpu=aarch64 tools=crossbuild-essential-arm64 ;; \
        *) echo "cgwarden runs on amd64 and arm64, and not on $TARGETARCH" >&2; exit 1 ;; \
    esac; \
    target=$cpu-unknown-linux-gnu; \
    if [ $cpu != "$(uname -m)" ]; then \
        apt-get update; apt-get install --yes --no-install-recommends $tools; rustup target add $target; \
    fi; \
    RUSTFLAGS="-Ctarget-feature=+crt-static -Clinker=$cpu-linux-gnu-gcc" cargo build --locked --release --target $target; \
    cp target/$target/release/cgwarden /cgwarden

FROM scratch
COPY --from=build /cgwarden /usr/local/bin/cgwarden
ENTRYPOINT ["/usr/local/bin/cgwarden"]
CMD ["run"]
