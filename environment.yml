# What it takes to build Mekong. `./run` installs this into .env/build.
channels:
  - conda-forge
dependencies:
  - gxx=14
  - binutils
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  - pkg-config
  - libgrpc=1.83
  - libprotobuf
  - libabseil=20260526
  - libhwy=1.4
  - ucc=1.8
  - libboost-devel=1.91
  - nlohmann_json=3
  - simdjson=4
  - pcre2=10
  - libutf8proc=2
  - libcurl=8
  - zstd=1
  - prometheus-cpp=1
  - cli11=2
  - indicators=2
  - gtest=1
  - gmock=1
  - rapidcheck
