# References, real clients and linters. `./run test` and `./run check` install this into .env/test.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2
  - clang-format=22
  - clang-tools=22
  - clang-22  # holds the compiler headers that clang-tidy reads
  - grpcurl
  - kustomize=5
  - openssh
  - prometheus
  - shellcheck
  - pip
  - pip:
      - transformers==5.17.*
      - jinja2==3.*
      - grpcio==1.*
      - grpcio-tools==1.*
      - grpcio-health-checking==1.*
      - openai
      - jsonschema==4.*
      - kubernetes-validate==1.*
      - psutil==7.*
      - scipy==1.*
      - pytest==9.*
      - pytest-timeout==2.*
      - mypy
      - ruff
