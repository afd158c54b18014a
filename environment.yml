# From the repository root: micromamba create -f environment.yml (or conda env create).
# Libraries come from pip at the versions that make installs; conda-forge's DGL would force torch 2.3.
name: mlsys-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[all]
