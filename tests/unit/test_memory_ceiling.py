import pytest

from lungfish.errors import StartupError
from lungfish.memory.ceiling import Ceiling, ceiling_of, require_room
from lungfish.memory.pool import Pool, container_pools

GIB = 2**30


def machine(total, available=None):
    return Pool("the machine", total * GIB, (total if available is None else available) * GIB)


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(("total", "limit"), [(20, 18), (50, 45), (128, 123)])
def test_a_tenth_of_memory_stays_free_up_to_five_gib(total, limit):
    assert ceiling_of([machine(total)], None).limit == limit * GIB


def test_a_budget_lowers_the_ceiling_and_never_raises_it():
    assert ceiling_of([machine(20)], GIB) == Ceiling(GIB, "--memory-budget", 18 * GIB)
    assert ceiling_of([machine(20)], 100 * GIB).limit == 18 * GIB
    assert ceiling_of([machine(20)], 100 * GIB, gpu_limit=12 * GIB).limit == 12 * GIB


def test_what_other_programs_hold_lowers_the_ceiling_only_for_now():
    ceiling = ceiling_of([machine(20, available=1)], None)
    assert (ceiling.limit, ceiling.spare, ceiling.now(resident=4 * GIB)) == (18 * GIB, -GIB, 3 * GIB)


def test_a_v2_limit_above_our_own_group_counts_and_its_file_pages_are_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/app.slice/lungfish.service",
        "sys/fs/cgroup/app.slice/lungfish.service/memory.max": "max",
        "sys/fs/cgroup/app.slice/memory.max": 8 * GIB,
        "sys/fs/cgroup/app.slice/memory.high": 6 * GIB,
        "sys/fs/cgroup/app.slice/memory.current": 5 * GIB,
        "sys/fs/cgroup/app.slice/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
    }
    [pool] = container_pools(tree(tmp_path, files), 64 * GIB)
    assert (pool.total, pool.available) == (6 * GIB, 4 * GIB)


def test_a_v1_container_whose_group_is_mounted_as_the_root_is_found(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
    }
    [pool] = container_pools(tree(tmp_path, files), 64 * GIB)
    assert (pool.total, pool.available) == (2 * GIB, GIB)


def test_no_groups_and_unlimited_groups_give_no_limit(tmp_path):
    assert container_pools(tmp_path, 64 * GIB) == []
    files = {"proc/self/cgroup": "4:memory:/", "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096}
    assert container_pools(tree(tmp_path, files), 64 * GIB) == []


def test_a_refusal_of_weights_tells_a_low_limit_from_a_busy_machine():
    require_room("m", 17 * GIB, GIB, ceiling_of([machine(20, available=19)], None))
    with pytest.raises(StartupError, match=r"need 5.0 GiB, and --memory-budget allows 4.0 GiB. Raise"):
        require_room("m", 5 * GIB, 0, ceiling_of([machine(20)], 4 * GIB))
    with pytest.raises(StartupError, match=r"need 5.0 GiB, and only 1.0 GiB .* Close other programs"):
        require_room("m", 5 * GIB, 0, ceiling_of([machine(20, available=3)], None))
