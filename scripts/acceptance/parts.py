"""The parts of the acceptance, and the commands that run them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]

PYTEST = "pytest"
FAULTS = "faults"
CALIBRATION = "calibration"
SWEEP = "sweep"
BILLION = "billion"
FAULTS_16 = "faults-bfloat16"
PARTS = (PYTEST, FAULTS, CALIBRATION, SWEEP, BILLION, FAULTS_16)
"""The parts in the order in which they start, the most valuable first."""

# What the jobs leave in their folders.
ENVIRONMENT = "environment.json"
RESULTS = "results.jsonl"
TRIALS = "faults.jsonl"
COMPARISONS = "comparisons.csv"
LOG = "log.txt"

CALIBRATED = ("llama", "mistral", "gpt2", "mixtral", "t5")
SWEPT = (
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox", "opt", "bloom"),
    *("falcon", "olmo2", "granite", "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "mamba", "jamba"),
    *("recurrent_gemma", "t5", "bart", "marian"),
)
_ACCEPT = ("--accept=packaged", "--diagnose=5")


@dataclass(frozen=True)
class Job:
    """One run of Python."""

    part: str
    folder: Path
    """The place for its log and all that it writes."""
    arguments: Sequence[str]
    cores: int = 1
    """How many cores it keeps busy."""
    threads: int = 1
    """How many threads each of its processes gets. A tiny model gains nothing from more than one."""

    @property
    def log(self) -> Path:
        return self.folder / LOG


def doctor_job(device: str, out: Path) -> Job:
    """Describes the host, and fails without the device. It also leaves the bytecode that every job would compile."""
    return Job("host", out / "host", ["-m", "inferdiff", "doctor", f"--device={device}", f"--json={out / ENVIRONMENT}"])


def plan(parts: Sequence[str], device: str, workers: int | None, cores: int, out: Path) -> list[Job]:
    """The jobs of these parts. Without ``workers``, each part gets a share of the cores, to run beside the others."""
    asked = [part for part in PARTS if part in parts]
    share = cores // len(asked)
    if cores >= 8:
        share += 1
    share = workers or max(1, min(8, share))
    jobs = {
        PYTEST: [_pytest_job(device, workers, cores, out / PYTEST)],
        FAULTS: _fault_jobs(FAULTS, device, "float32", share, out / FAULTS),
        CALIBRATION: [_calibration_job(device, name, out / CALIBRATION / name) for name in CALIBRATED],
        SWEEP: [_sweep_job(device, share, out / SWEEP)],
        BILLION: [_large_llama_job(device, share, out / BILLION)],
        FAULTS_16: _fault_jobs(FAULTS_16, device, "bfloat16", share, out / FAULTS_16),
    }
    return [job for part in asked for job in jobs[part]]


def _pytest_job(device: str, workers: int | None, cores: int, folder: Path) -> Job:
    arguments = ["-m", "pytest", "-m", "cpu" if device == "cpu" else "gpu", f"--inferdiff-out={folder}"]
    arguments += ["--verbose", "--color=no", "--durations=20", "-p", "no:cacheprovider"]
    if ":" in device:
        arguments.append(f"--inferdiff-device={device}")
    if workers:
        arguments += ["-n", str(workers)]
    return Job(PYTEST, folder, arguments, cores=workers or max(1, cores * 3 // 8))  # it chooses its workers itself


def _fault_jobs(part: str, device: str, dtype: str, cores: int, folder: Path) -> list[Job]:
    command = [str(PROJECT / "benchmarks/plant_faults.py"), f"--device={device}", f"--dtype={dtype}"]
    shards = min(cores, 16)  # each must get some faults
    jobs = []
    for shard in range(1, shards + 1):
        own_folder = folder / str(shard)
        jobs.append(Job(part, own_folder, [*command, f"--shard={shard}/{shards}", f"--out={own_folder / TRIALS}"]))
    return jobs


def _calibration_job(device: str, model_type: str, folder: Path) -> Job:
    arguments = [str(PROJECT / "scripts/calibrate.py"), f"--device={device}", "--seeds=1", f"tiny:{model_type}"]
    return Job(CALIBRATION, folder, [*arguments, f"--csv={folder / COMPARISONS}", f"--results={folder / RESULTS}"])


def _sweep_job(device: str, cores: int, folder: Path) -> Job:
    arguments = ["-m", "inferdiff", "sweep", *SWEPT, f"--device={device}", *_ACCEPT]
    return Job(SWEEP, folder, [*arguments, f"--workers={cores}", f"--out={folder}"], cores)


def _large_llama_job(device: str, cores: int, folder: Path) -> Job:
    threads = cores if device == "cpu" else 1
    arguments = [str(PROJECT / "benchmarks/check_large_llama.py"), f"--device={device}", *_ACCEPT, f"--out={folder}"]
    return Job(BILLION, folder, arguments, cores=threads, threads=threads)
