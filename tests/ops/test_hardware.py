import psutil
import pytest

from hopejax.ops import hardware


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (
            "0::/slurmstepd.scope/job_7/step_0/task_0",
            {
                "slurmstepd.scope/job_7/step_0/task_0/memory.max": "max",
                "slurmstepd.scope/job_7/memory.max": 2000,
                "slurmstepd.scope/job_8/memory.max": 1000,
                "slurmstepd.scope/memory.max": 3000,
            },
            2000,
        ),
        (
            "5:cpu:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job_7/memory.limit_in_bytes": 2000,
                "memory/other/memory.limit_in_bytes": 1000,
            },
            2000,
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2000}, 2000),
        ("0::/", {"memory.max": 2000}, 2000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
    ids=["slurm v2", "slurm v1", "container v1", "container v2", "unlimited"],
)
def test_get_host_memory_bytes_in_cgroup_returns_lowest_limit(
    tmp_path, monkeypatch, membership, limits, expected
):
    for name, content in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert hardware.get_host_memory_bytes() == expected
