"""All that touches torch and torchrec. The rest of the package imports it only on demand."""

from constraints.errors import MissingRuntimeError

_REMEDY = """\
With an NVIDIA driver:
    pip install torch torchrec
Without one, the default fbgemm-gpu cannot load, so use its CPU build:
    pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu
    pip install torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions
    pip install --no-deps torchrec==1.8.0
Planning from Tables, a DataFrame or a CSV file needs neither."""  # noqa: E501

try:
    import torchrec  # noqa: F401
except Exception as error:  # A mismatched FBGEMM raises OSError, AttributeError and others.
    raise MissingRuntimeError(
        f"This call needs torchrec, which cannot be imported ({type(error).__name__}: {error}).\n"
        + _REMEDY
    ) from error
