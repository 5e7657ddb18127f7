# For `snakemake --sdm conda`. The pins are those of requirements.txt, less what only Snakemake's own process needs.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - bitsandbytes==0.51.0
      - chardet==7.8.0
      - datasets==5.2.0
      - filelock==4.7.0
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - ml-dtypes==0.6.0
      - numba==0.68.1
      - numpy==2.4.6
      - pandas==3.1.2
      - peft==0.22.0
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - python-calamine==0.12.0
      - requests==2.34.2
      - rouge-score==0.1.2
      - safetensors==0.8.0
      - torch==2.13.0
      - transformers==5.27.1
      - urllib3==2.8.1
      - xopen==2.1.0
      - xxhash==4.1.0
