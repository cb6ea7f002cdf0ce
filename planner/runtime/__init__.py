"""All that touches torch and torchrec. The rest of the package imports it only on demand."""

from importlib.util import find_spec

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
    import torchrec
except Exception as error:  # A mismatched FBGEMM raises OSError, AttributeError and others.
    raise MissingRuntimeError(
        f"This call needs torchrec, which cannot be imported ({type(error).__name__}: {error}).\n"
        + _REMEDY
    ) from error

if find_spec("torchrec.distributed.sharding.grid_sharding") is None:  # It came with 1.1.
    raise MissingRuntimeError(
        f"This call needs torchrec 1.1 or later, and {getattr(torchrec, '__version__', 'an older')}"
        " is installed. Upgrade it, with torch and FBGEMM. "
        "Planning from Tables, a DataFrame or a CSV file needs none of them."
    )
