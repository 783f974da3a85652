"""Made-up machines, written out as the files that Linux would show."""

import os
from pathlib import Path

GIB = 1 << 30
# Captures of real ones. They are kept outside the repository: see docs/development.md.
CAPTURES = Path(
    os.environ.get("PADDOCK_TEST_MACHINES", Path(__file__).parents[3] / "shared/machines")
)


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


def write_machine(
    root, nodes=2, cores=4, smt=2, l3_cores=None, ddr=32 * GIB, extra=None, socket_nodes=2
):
    """CPU n + nodes * cores is the sibling of CPU n.

    `extra` is (bytes, bandwidth) of a CPU-less node beside each of the others.
    """
    total, files = nodes * cores, {}
    files["sys/devices/system/cpu/online"] = f"0-{total * smt - 1}"

    def cpus_of(first, count):
        return ",".join(f"{first + t * total}-{first + t * total + count - 1}" for t in range(smt))

    for cpu in range(total * smt):
        core, folder, l3 = cpu % total, f"sys/devices/system/cpu/cpu{cpu}", l3_cores or cores
        files[f"{folder}/topology/thread_siblings_list"] = cpus_of(core, 1)
        files[f"{folder}/topology/physical_package_id"] = core // cores // socket_nodes
        files[f"{folder}/cache/index3/level"] = 3
        files[f"{folder}/cache/index3/shared_cpu_list"] = cpus_of(core // l3 * l3, l3)

    def distance(a, b):
        home_a, home_b = a % nodes, b % nodes
        is_near = home_a // socket_nodes == home_b // socket_nodes
        base = 10 if home_a == home_b else 12 if is_near else 21
        return 10 if a == b else base + 3 * (max(a, b) >= nodes)

    everyone = range(nodes * (2 if extra else 1))
    for node in everyone:
        folder = f"sys/devices/system/node/node{node}"
        size, bandwidth = (ddr, 60_000) if node < nodes else extra
        files[f"{folder}/cpulist"] = cpus_of(node * cores, cores) if node < nodes else ""
        files[f"{folder}/distance"] = " ".join(str(distance(node, other)) for other in everyone)
        files[f"{folder}/meminfo"] = "\n".join(
            f"Node {node} {name}: {size // 1024} kB" for name in ("MemTotal", "MemFree")
        )
        if extra:
            files[f"{folder}/access1/initiators/read_bandwidth"] = bandwidth
            files[f"{folder}/access1/initiators/node{node % nodes}"] = ""
    return write(root, files)
