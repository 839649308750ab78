# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t mekong .
#   docker build -f deploy/Dockerfile -t mekong:cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build-cuda
ENV MEKONG_CUDA=ON
FROM ubuntu:24.04 AS build-cpu

FROM build-${DEVICE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl
COPY . /source
RUN --mount=type=cache,target=/source/.env \
    /source/run build package && \
    mkdir /opt/mekong && tar -xf /source/build/mekong-*.tar.gz -C /opt/mekong --strip-components 1

FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS runtime-cuda
FROM ubuntu:24.04 AS runtime-cpu

FROM runtime-${DEVICE}
RUN apt-get update && \
    apt-get install --yes --no-install-recommends ca-certificates ffmpeg ibverbs-providers libibverbs1 && \
    rm -rf /var/lib/apt/lists && \
    useradd --uid 10001 --create-home mekong && install -d -o mekong -g mekong /models
COPY --from=build /opt/mekong /opt/mekong
ENV PATH=/opt/mekong/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8000 50051 50052
ENTRYPOINT ["mekong"]
CMD ["--help"]
