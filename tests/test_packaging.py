"""The package in fresh processes: the command, the wheel, and what gets imported."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from planner import Plan

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CSV = "name,num_embeddings,embedding_dim\nusers,40000000,128\ncountry,200,16\n"
PLAN = ["-m", "planner", "plan", "tables.csv", "--hardware", "a100-80gb", "--world-size", "2"]


@pytest.fixture
def python(tmp_path):
    (tmp_path / "tables.csv").write_text(CSV)

    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )

    return run


def test_the_wheel_plans_from_any_folder(python, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    site = {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in python("-c", "import planner; print(planner.__file__)", **site).stdout
    done = python(*PLAN, "--output", "plan.json", **site)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"{Plan.from_json(tmp_path / 'plan.json')}\n"


@pytest.mark.parametrize(
    ("more", "code", "message"),
    [
        (["--optimizer", "adamw"], 2, "Did you mean 'adam'"),
        (["--reserve", "80GiB"], 3, "No valid plan exists"),
        (["--time-limit", "1e-9"], 4, "may still exist"),
    ],
)
def test_a_mistake_gets_its_exit_code_and_no_traceback(python, more, code, message):
    done = python(*PLAN, *more)
    assert done.returncode == code
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_help_imports_nothing_heavy(python):
    imported = python("-X", "importtime", "-m", "planner", "plan", "--help")
    assert "--rule KEY=SHORTHAND" in imported.stdout
    assert not re.search(r"\| +(numpy|ruamel|openpyxl|pyarrow|ortools)", imported.stderr)


def test_planning_from_a_file_imports_no_torch(python):
    code = (
        "import sys; from planner import *\n"
        "made = plan('tables.csv', 'h100', world_size=8, constraints={'c*': 'data_parallel'})\n"
        "loaded = Plan.from_json(made.to_json()); str(loaded), loaded.tables\n"
        "print([name for name in ('torch', 'torchrec', 'fbgemm_gpu') if name in sys.modules])"
    )
    assert python("-c", code).stdout == "[]\n"


@pytest.mark.parametrize(
    "failure", ["ModuleNotFoundError('torchrec')", "OSError('libnvidia-ml.so.1')"]
)
def test_an_unimportable_torchrec_gets_the_remedy(python, tmp_path, failure):
    (tmp_path / "torchrec.py").write_text(f"raise {failure}")
    for code in (
        "from planner import CpSatPlanner",
        "from planner import plan; plan('tables.csv', 'h100', world_size=1).to_torchrec()",
    ):
        assert "pip install --no-deps torchrec" in python("-c", code).stderr


@pytest.mark.parametrize("name", ["constraints", "hardware_profiles"])
def test_a_users_module_that_hides_ours_gets_the_remedy(python, tmp_path, name):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('this must not run')")
    assert f"{name}.py hides shardplan's own package" in python("-c", "import planner").stderr


def test_busy_processes_with_other_hash_seeds_give_one_plan():
    tables = ROOT / "examples" / "mlperf_dlrm_dcnv2.csv"
    code = (
        "import sys; from planner import *\n"
        "rules = {'*': Rule(compute_kernels={'fused', 'dense', 'fused_uvm_caching'})}\n"
        "print(plan(sys.argv[1], 'v100-32gb', world_size=6, local_world_size=3,"
        " optimizer='adagrad', constraints=rules, options=SolveOptions(effort=0.3)).to_json())"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, tables],
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
            stdout=subprocess.PIPE,
        )
        for seed in range(4)
    ]
    (text,) = {process.communicate()[0] for process in processes}
    assert len(Plan.from_json(text).tables) == 26


def test_a_processor_without_vector_instructions_gives_the_same_plans():
    code = (
        "import sys; from planner import plan\n"
        "for hardware, ranks in [('a100-80gb', 8), ('a100-40gb', 8), ('a100-80gb', 4)]:\n"
        "    job = {'world_size': ranks, 'batch_size': 8192, 'optimizer': 'adagrad'}\n"
        "    print(plan(sys.argv[1], hardware, **job).fingerprint)"
    )
    found = np.show_config(mode="dicts")["SIMD Extensions"]["found"]
    usual, plain = (
        subprocess.check_output(
            [sys.executable, "-c", code, ROOT / "examples" / "mlperf_dlrm_dcnv2.csv"],
            env={**os.environ, "NPY_DISABLE_CPU_FEATURES": " ".join(disabled)},
        ).split()
        for disabled in ([], found)
    )
    assert len(set(usual)) == 3
    assert plain == usual
