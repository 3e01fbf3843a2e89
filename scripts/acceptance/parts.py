"""The parts of the acceptance, as the processes that run them, in the order in which those start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]

PYTEST, FAULTS, CALIBRATION, SWEEP, BILLION, FAULTS_16 = PARTS = (
    "pytest",
    "faults",
    "calibration",
    "sweep",
    "billion",
    "faults-bfloat16",
)
"""The most valuable first."""

RESULTS, TRIALS, COMPARISONS = "results.jsonl", "faults.jsonl", "comparisons.csv"
"""What a job leaves in its folder."""

CALIBRATED = ("llama", "mistral", "gpt2", "mixtral", "t5")
SWEPT = (
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox", "opt", "bloom"),
    *("falcon", "olmo2", "granite", "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "mamba", "jamba"),
    *("recurrent_gemma", "t5", "bart", "marian"),
)
_ACCEPT = ("--accept=packaged", "--diagnose=5")


@dataclass(frozen=True)
class Job:
    part: str
    folder: Path
    """For its log and all that it writes."""
    arguments: Sequence[str]
    """Python's."""
    cores: int = 1
    """How many it keeps busy."""
    threads: int = 1
    """Of each of its processes. A tiny model gains nothing from more than one."""

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"


def plan(parts: Sequence[str], device: str, workers: int | None, cores: int, out: Path) -> list[Job]:
    """Without ``workers``, the cores are shared out so that on a large host the parts run side by side."""
    asked = [part for part in PARTS if part in parts]
    share = workers or max(1, min(8, cores // len(asked) + (cores >= 8)))
    return [job for part in asked for job in _jobs(part, device, workers, share, cores, out / part)]


def _jobs(part: str, device: str, workers: int | None, share: int, cores: int, folder: Path) -> list[Job]:
    on = f"--device={device}"
    if part == PYTEST:
        arguments = ["-m", "pytest", "-m", "cpu" if device == "cpu" else "gpu", f"--inferdiff-out={folder}"]
        arguments += ["--verbose", "--color=no", "--durations=20", "-p", "no:cacheprovider"]
        arguments += [f"--inferdiff-device={device}"] * (":" in device) + ["-n", str(workers)] * bool(workers)
        return [Job(part, folder, arguments, workers or max(1, cores * 3 // 8))]  # it chooses its workers itself
    if part == SWEEP:
        sweep = ["-m", "inferdiff", "sweep", *SWEPT, on, *_ACCEPT, f"--workers={share}", f"--out={folder}"]
        return [Job(part, folder, sweep, share)]
    if part == BILLION:
        threads = share if device == "cpu" else 1
        check = [str(SCRIPTS / "check_large_llama.py"), on, *_ACCEPT, f"--out={folder}"]
        return [Job(part, folder, check, threads, threads)]
    if part == CALIBRATION:
        calibrate = [str(SCRIPTS / "calibrate.py"), on, "--seeds=1"]
        return [
            Job(part, own, [*calibrate, f"tiny:{own.name}", f"--csv={own / COMPARISONS}", f"--results={own / RESULTS}"])
            for own in (folder / name for name in CALIBRATED)
        ]
    plant = [str(SCRIPTS / "plant_faults.py"), on, f"--dtype={'bfloat16' if part == FAULTS_16 else 'float32'}"]
    shards = min(share, 16)  # each must get some faults
    return [
        Job(part, own, [*plant, f"--shard={own.name}/{shards}", f"--out={own / TRIALS}"])
        for own in (folder / str(shard + 1) for shard in range(shards))
    ]
