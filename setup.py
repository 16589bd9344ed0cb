import re
from pathlib import Path

from setuptools import find_namespace_packages, setup

README = Path(__file__).with_name("README.md")
PACKAGE = Path(__file__).with_name("minigrad").joinpath("__init__.py").read_text(encoding="utf-8")

# Kernels are compiled by these packages, so a GPU needs its driver and no CUDA toolkit.
CUDA = ["cuda-bindings>=13.0.3,<14", "nvidia-cuda-nvrtc>=13,<14", "triton>=3.6,<3.10"]
# Later releases of Triton assemble for some GPUs with CUDA 13, which an older driver cannot load.
CUDA_12 = ["cuda-bindings>=12.9.4,<13", "nvidia-cuda-nvrtc-cu12>=12.8", "triton>=3.6,<3.7"]
SERVE = ["starlette>=0.40", "uvicorn>=0.30", "pydantic>=2.8", "prometheus_client>=0.20"]

setup(
    name="minigrad",
    version=re.findall(r'__version__ = "(.+)"', PACKAGE)[0],
    description="A small lazy tensor framework that compiles for CPUs and NVIDIA GPUs",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_namespace_packages(
        include=["minigrad", "minigrad.*", "extra", "extra.*"], exclude=["*.__pycache__"]
    ),
    package_data={"": ["py.typed", "*.c", "*.h", "*.cu", "*.html"]},
    install_requires=[
        "numpy>=2.1",
        "ml_dtypes>=0.5",
        "tqdm",
        "huggingface_hub",
        "sentencepiece>=0.2",
        "protobuf",  # sentencepiece's files
        "tokenizers>=0.21,<1",
        "jinja2>=3.1.6",
        "tensorboard",
    ],
    extras_require={
        "cuda": CUDA,
        "cuda12": CUDA_12,
        "pycuda": [*CUDA, "pycuda>=2026.1"],  # it builds from source, against the CUDA toolkit
        "serve": SERVE,
        "eval": ["lm-eval>=0.4.13"],
        "distributed": ["mpi4py>=4"],
        "nccl": ["mpi4py>=4", "nvidia-nccl-cu13"],
        "test": [
            *SERVE,
            "openai",
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "torch",
            "transformers>=5",
            "peft",
            "safetensors",
            "gguf",
            "hqq",
            "compressed-tensors",
            "bitsandbytes",
            "accelerate",
            "lm-eval>=0.4.13",
            "tiktoken",
            "setuptools",
            "ruff",
            "mypy",
        ],
    },
    entry_points={"console_scripts": ["minigrad=extra.cli:main"]},
)
