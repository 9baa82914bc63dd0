"""What a device can do, and which device a trace is for."""

import jax

from jaxattn.errors import InputError
from pallas_kernels.common.contract import Hardware

tracing_for = jax.make_user_context(None)
"""Inside `with tracing_for(hardware)`, a trace takes that card's kernels, whatever devices are here."""


def hardware_of(device: jax.Device) -> Hardware:
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if not (major.isdigit() and minor.isdigit()):  # AMD's GPUs answer with a name such as gfx942
        return Hardware(device.platform, device.device_kind)
    return Hardware(
        device.platform,
        device.device_kind,
        capability=(int(major), int(minor)),
        multiprocessors=device.core_count,
    )


def hardware_with(capability: tuple[int, int]) -> Hardware:
    """A card that is not here, to plan for."""
    is_pair = isinstance(capability, tuple | list) and len(capability) == 2
    if not (is_pair and all(isinstance(part, int) and part >= 0 for part in capability)):
        raise InputError(f"capability is {capability!r}; pass (major, minor), such as (7, 5) for a T4.")
    major, minor = capability
    return Hardware("gpu", "a GPU", (major, minor))


def default_hardware() -> Hardware:
    """`jax.default_device`, else the first device."""
    if tracing_for.value is not None:
        return tracing_for.value
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        try:
            device = jax.local_devices(backend=device)[0]
        except (RuntimeError, AssertionError) as error:  # the second if JAX_PLATFORMS leaves no backend
            raise InputError(
                f"JAX cannot start a device: {str(error).rstrip('.') or 'none of JAX_PLATFORMS is here'}. "
                "`jaxattn doctor` gives the cause, and JAX_PLATFORMS=cpu runs on the CPU."
            ) from error
    return hardware_of(device)


def mosaic_compiles_for_another(hardware: Hardware) -> bool:
    """Whether it is one of this host's GPUs, and Mosaic GPU would compile for another capability.

    That goes by the default device. It assumes an H100 if that is no GPU, or inside a mesh of another kind.
    """
    default, of_mesh = default_hardware(), jax.sharding.get_abstract_mesh().abstract_device
    assumes_h100 = default.capability is None or (of_mesh is not None and of_mesh.device_kind != default.name)
    if hardware.capability in (None, default.capability) or (assumes_h100 and hardware.capability == (9, 0)):
        return False
    return any(hardware_of(device) == hardware for device in jax.devices())


def current_hardware(*operands: object) -> Hardware:
    """The device that a call on `operands` will run on.

    A trace does not see its device. So go by the operands' devices or mesh, else by the enclosing
    mesh, else by the default device.
    """
    meshes = []
    for operand in operands:
        if isinstance(operand, jax.core.Tracer):
            meshes.append(jax.typeof(operand).sharding.mesh)
        elif isinstance(operand, jax.Array) and operand.committed:
            return _the_one({hardware_of(device) for device in operand.devices()})
    default = default_hardware()
    for mesh in (*meshes, jax.sharding.get_abstract_mesh()):
        if (described := mesh.abstract_device) is not None:
            if described.device_kind == default.name:
                return default
            return _find(described.platform, described.device_kind)
    return default


def _find(platform: str, kind: str) -> Hardware:
    """A traced mesh knows only the kind of its devices; a real device of that kind knows the rest."""
    for device in jax.devices():
        if device.device_kind == kind:
            return hardware_of(device)
    return Hardware(platform, kind)


def _the_one(found: set[Hardware]) -> Hardware:
    if len({hardware.capability for hardware in found}) > 1:
        names = " and ".join(sorted(map(str, found)))
        raise InputError(
            f"The arrays lie on {names}, and one process serves one compute capability. "
            "Choose the GPUs of one kind with CUDA_VISIBLE_DEVICES."
        )
    return min(found, key=lambda hardware: hardware.multiprocessors)
