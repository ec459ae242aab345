"""Devices to compile for that this machine doesn't have.

Use one process for each target: an earlier compile can make a later one pass falsely.
"""

import contextlib
import os
import socket

# Topology and accelerator type.
TPUS = {"v5e": ("v5e:2x2", "v5litepod-4"), "v6e": ("v6e:2x2", "v6e-4")}
# Name, compute capability, multiprocessors, and KiB of shared memory on each.
GPUS = {
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 228),
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 164),
    "a10": ("NVIDIA A10", (8, 6), 72, 100),
    "l4": ("NVIDIA L4", (8, 9), 58, 100),
    "b200": ("NVIDIA B200", (10, 0), 148, 228),
    "rtx6000": ("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 100),
    "t4": ("Tesla T4", (7, 5), 40, 64),
}


def require_no_network():
    """libtpu calls a cloud metadata address as it starts, so it may start only where it can't."""
    interfaces = sorted(name for _, name in socket.if_nameindex() if name != "lo")
    with open("/proc/net/route") as routes:
        routed = len(routes.readlines()) > 1
    # An empty namespace holds only loopback, and the idle devices of any loaded tunnel drivers.
    tunnels = ("sit0", "tunl0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6")
    if routed or any(not name.startswith(tunnels) for name in interfaces):
        raise SystemExit(
            "Refusing to start libtpu outside an empty network namespace: "
            f"this one has {interfaces}. Run the command under `unshare -n`."
        )


def _gpu_config(name, capability, cores, shared):
    feature = "ACCELERATED_FEATURES" if capability >= (9, 0) else "NONE"
    return f"""
    gpu_device_info {{
      threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
      shared_memory_per_block: 49152  shared_memory_per_core: {shared << 10}
      shared_memory_per_block_optin: {min(shared, max(shared - 1, 64)) << 10}
      core_count: {cores}  fpus_per_core: 64  clock_rate_ghz: 1.5
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      registers_per_core_limit: 65536  registers_per_block_limit: 65536
      memory_bandwidth: 2000000000000  l2_cache_size: 41943040  device_memory_size: 85899345920
      cuda_compute_capability {{
        major: {capability[0]}  minor: {capability[1]}  feature_extension: {feature}
      }}
    }}
    platform_name: "CUDA"
    dnn_version_info {{ major: 9 }}
    device_description_str: "{name}"
    """


def card(target):
    """An abstract device that tells Mosaic GPU its architecture, as a real one does."""
    import jax

    kind, capability, cores, _ = GPUS[target]

    class Card(jax.sharding.AbstractDevice):
        compute_capability = "{}.{}".format(*capability)

    return Card(kind, cores, "gpu")


@contextlib.contextmanager
def compiling_for(target):
    """Gives a sharding on one device of `target`, for `ShapeDtypeStruct`s. Import jax inside."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if target in TPUS:
        require_no_network()
        topology, accelerator = TPUS[target]
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=accelerator,
            TPU_WORKER_HOSTNAMES="localhost",
            ALLOW_MULTIPLE_LIBTPU_LOAD="true",
        )
    import jax
    from jax.experimental import topologies

    if target in TPUS:
        device = topologies.get_topology_desc(topology, "tpu").devices[0]
        abstract = jax.sharding.AbstractDevice(device.device_kind, 1, "tpu")
    else:
        options = {"topology": "1x1x1", "target_config": _gpu_config(*GPUS[target])}
        device = topologies.get_topology_desc(target, "cuda", **options).devices[0]
        abstract = card(target)
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((), (), abstract_device=abstract)
    ):
        yield jax.sharding.make_single_device_sharding(device)


def tpu_mesh(target):
    """The four chips of `target` on explicit axes. Call it inside `compiling_for`."""
    import jax
    from jax.experimental import topologies

    require_no_network()
    devices = topologies.get_topology_desc(TPUS[target][0], "tpu").devices
    return jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2, devices=devices)
