# What fetches xgrammar's source package. pip reads a package's metadata with that package's build backend.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - scikit-build-core=0
  - setuptools-scm
