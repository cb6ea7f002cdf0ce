"""The installed torchrec and FBGEMM, and their limits.

torchrec's release is told by its attributes, since a nightly's version is a date, and a source
build's is often that of the release before.
"""

import re
from typing import Any

import fbgemm_gpu
import torch
import torchrec
from torchrec.distributed import comm, utils
from torchrec.distributed.sharding.grid_sharding import GridPooledEmbeddingDist

from constraints.errors import MissingRuntimeError
from planner.problem.release import Release

# FBGEMM's CUDA kernel for wider pooled tables returned zeros until this release.
_WIDE_SINCE, _WIDEST_BEFORE = (1, 7), 1024
# FBGEMM 1.n is built against torch 2.(n + 5), and loads with no other.
_TORCH_AHEAD = 5
_FIRST_YEAR = 2000


def installed_release() -> Release:
    """The limits of the installed torchrec and FBGEMM.

    Where they are the default ones it returns the default `Release`, so that fingerprints stay
    equal.
    """
    limits: dict[str, Any] = {}
    if _fbgemm_version() < _WIDE_SINCE:
        limits["widest_pooled_shard"] = _WIDEST_BEFORE
    if hasattr(GridPooledEmbeddingDist, "_preprocess_batch_size_per_rank_per_feature"):
        limits["variable_batch_lacks"] = ()
    if not limits:
        return Release()
    return Release(name=f"{torchrec_name()} with {_name('FBGEMM', fbgemm_gpu)}", **limits)


def torchrec_name() -> str:
    return _name("torchrec", torchrec)


def at_least_1_5() -> bool:
    """Whether torchrec is 1.5 or later, where feature processors run before ids split by rows."""
    return hasattr(utils, "modify_input_for_feature_processor")


def require_1_5(what: str, remedy: str) -> None:
    if not at_least_1_5():
        raise MissingRuntimeError(
            f"{what} needs torchrec 1.5 or later, and this is {torchrec_name()}. "
            f"Upgrade, or {remedy}."
        )


def hosts_per_pod() -> int | None:
    """The pod size that torchrec's default topology reads from the environment, since 1.6."""
    read = getattr(comm, "get_topology_domain_multiple", None)
    return read() if read else None


def _fbgemm_version() -> tuple[int, int]:
    """FBGEMM's major and minor version.

    That of a nightly or source build is inferred from torch's. With a prerelease of torch, it
    counts as the release before.
    """
    if (version := _numbers(fbgemm_gpu)) is not None:
        return version
    major, minor = _numbers(torch) or (2, 0)
    unreleased = re.match(r"[\d.]+(a|b|rc|dev)", torch.__version__) is not None
    return major - 1, minor - _TORCH_AHEAD - unreleased


def _numbers(package: Any) -> tuple[int, int] | None:
    found = re.match(r"(\d+)\.(\d+)", str(getattr(package, "__version__", "")))
    return (int(found[1]), int(found[2])) if found and 0 < int(found[1]) < _FIRST_YEAR else None


def _name(label: str, package: Any) -> str:
    version = _numbers(package)
    return f"{label} {version[0]}.{version[1]}" if version else f"a development build of {label}"
