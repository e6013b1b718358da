FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && mkdir /data

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/ferrypost /usr/local/bin/
COPY --from=build --chown=1883:1883 /data /var/lib/ferrypost
COPY packaging/container.toml /etc/ferrypost/ferrypost.toml
USER 1883:1883
VOLUME /var/lib/ferrypost
EXPOSE 1883 8080
ENTRYPOINT ["ferrypost"]
CMD ["serve", "-c", "/etc/ferrypost/ferrypost.toml"]
