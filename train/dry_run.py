"""`--dry-run`: print what each device would hold, and search for the flags that would make the run fit."""

import bisect
import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

import jax

from jaxattn.errors import InputError
from jaxattn.utils.terminal import say
from pallas_kernels.triton import toolchain

from .cards import GIB, Cards, choose_cards, planning_for
from .config import LoRAConfig, TrainConfig, flat_settings
from .distributed.mesh import divisors
from .frozen import FrozenBase
from .job import attention_plan
from .memory import Footprint, Subject, device_bytes
from .optimizer import check_loss_scale

_SAFE_SHARE = 0.9  # of the limit, since the estimate may be a tenth too low
_MOST_DEVICES = 64


def dry_run(config: TrainConfig) -> None:
    # Another program may be using this host's GPUs.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if config.card is not None and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")
    cards = choose_cards(config)
    with planning_for(cards.hardware):
        run = Subject.of(config).footprint(config, cards.devices)
        check_loss_scale(config, run.subject.dtype)
        say(f"{_describe(run, cards)}\n{_table(run, cards)}")
        for line in _verdict(run, cards):  # each as soon as it is known
            say(line)


def _verdict(run: Footprint, cards: Cards) -> Iterator[str]:
    asked, room = run.config, _SAFE_SHARE * cards.limit
    if run.peak <= room:
        yield "It fits."
        return
    yield "It may just fit, within the estimate's error." if run.peak <= cards.limit else "It does not fit."
    if max(run.step, run.start) <= room:
        yield f"It fits with: {_advice(asked, replace(run, config=replace(asked, sample_tokens=0)), room)}"
    elif lean := _leanest(run, cards.devices, room):
        yield f"It fits with: {_advice(asked, _cheapest(lean, asked, cards.devices, room), room)}"
    else:
        yield f"No flags that keep its arithmetic leave it room on {cards.devices} x {cards.hardware.name}."
        other = None
        for other in _other_ways(run, cards.devices, room):
            yield f"It would fit with: {_advice(asked, other, room)}"
        if other is None:
            new = " A new model's float32 weights must fit one card." * (asked.init_from is None)
            yield f"Choose a smaller model, a shorter --sequence-length or a larger card.{new}"


def _describe(run: Footprint, cards: Cards) -> str:
    config, subject, shape = run.config, run.subject, run.subject.shape
    packed = replace(config, pack_documents=config.pack_documents or subject.chats)
    family = attention_plan(packed, shape, subject.dtype, run.mesh, subject.length).implementation
    capability = cards.hardware.capability or (0, 0)
    stands_in = family != "hopper" and toolchain.target(capability) and toolchain.refusal(capability)
    parts = f", in {config.accumulation_steps} parts" * (config.accumulation_steps > 1)
    remat = ", with rematerialisation" * config.remat
    mesh = f": {run.learner.placement}" * (run.mesh.size > 1)
    lines = {
        "device": f"{cards.hardware}{', assumed: --card names another' * cards.is_assumed}",
        "dtype": subject.dtype.name,
        "attention": f"{family}, since triton cannot be traced on this host" if stands_in else family,
        "mesh": f"{run.mesh.size} of {cards.devices} devices{mesh}" * (cards.devices > 1),
        "model": f"{shape.num_layers} layers, width {shape.width}, vocabulary {shape.vocab_size}",
        "LoRA": str(subject.base or ""),
        "steps": f"{config.batch_size} x {subject.length} tokens{parts}{remat}",
    }
    return "".join(f"{name:<11}{text}\n" for name, text in lines.items() if text)


def _table(run: Footprint, cards: Cards) -> str:
    state = run.state
    sizes = {
        "trained weights": device_bytes(state.weights),
        "optimizer state": device_bytes(state.opt_state),
        "16-bit copies": device_bytes(state.copies),
        "frozen base": device_bytes(state.frozen),
        "gradients and activations": run.temporaries,
        "a step in all": run.step * (run.peak > run.step),
        "the start, with the new model whole": run.start * (run.start > run.step),
        "the sample, with the weights gathered": run.sample * (run.sample > run.step),
        "peak": run.peak,
        f"JAX may use {cards.share:.0%} of {cards.memory / GIB:.1f}": cards.limit,
    }
    table = "".join(f"  {name:<38}{size / GIB:>8.2f}\n" for name, size in sizes.items() if size)
    return f"{'On each device, estimated':<45}GiB\n{table}"


def _leanest(run: Footprint, devices: int, room: float) -> Footprint | None:
    """With every saving on, and layers or sequences split over the fewest devices with which it fits."""
    config = replace(run.config, remat=True, fsdp=run.config.fsdp or devices > 1, sample_tokens=0)
    tensor, context = config.tensor_parallel, config.context_parallel
    splits = (pair for n in divisors(devices) for pair in ((n * tensor, context), (tensor, n * context)))
    for pair in dict.fromkeys(splits):
        split = replace(config, tensor_parallel=pair[0], context_parallel=pair[1])
        if not _accumulations(run, split, devices):  # FSDP takes all devices, which the batch may not
            split = replace(split, fsdp=run.config.fsdp)
        if found := _in_parts(run, split, devices, room):
            return found
    return None


def _cheapest(run: Footprint, asked: TrainConfig, devices: int, room: float) -> Footprint:
    """Take back each saving that it can do without, the dearest first."""
    if not asked.remat:
        run = _in_parts(run, replace(run.config, remat=False), devices, room) or run
    if run.config.fsdp and not asked.fsdp:
        run = _in_parts(run, replace(run.config, fsdp=False), devices, room) or run
    most = run.config.accumulation_steps
    fewer = [x for x in _accumulations(run, run.config, devices) if x.config.accumulation_steps < most]
    if fewer and fewer[0].fits(room):  # apart from the others, since one part needs no sum of gradients
        return fewer[0]
    return [*fewer, run][bisect.bisect(fewer, False, lo=min(1, len(fewer)), key=lambda x: x.fits(room))]


def _in_parts(run: Footprint, config: TrainConfig, devices: int, room: float) -> Footprint | None:
    """`config` in the most parts, or else in one, if that fits."""
    if not (runs := _accumulations(run, config, devices)):
        return None
    if (most := runs[-1]).fits(room):
        return most
    # One part needs no sum of gradients, which is all that it can save.
    return runs[0] if most.fits(room + device_bytes(most.state.weights)) and runs[0].fits(room) else None


def _accumulations(run: Footprint, config: TrainConfig, devices: int) -> list[Footprint]:
    """`config` with each number of parts that the trainer takes, and that leaves no more devices idle."""
    runs = []
    for parts in divisors(config.batch_size):
        with contextlib.suppress(InputError):
            runs.append(run.subject.footprint(replace(config, accumulation_steps=parts), devices))
    return [x for x in runs if x.mesh.size >= run.mesh.size]


def _other_ways(run: Footprint, devices: int, room: float) -> Iterator[Footprint]:
    """The fewest devices that would do, and the least change to the arithmetic."""
    config, more = run.config, devices
    while (more := 2 * more) <= _MOST_DEVICES:
        wider = replace(run, config=replace(config, devices=more, data_parallel=None))
        if found := _leanest(wider, more, room):
            yield found
            break
    if (source := run.subject.source) is None:
        return
    lora = config.lora if config.lora.rank else LoRAConfig(rank=16)
    adapted = replace(config, lora=lora, matmul_dtype=None, optimizer=replace(config.optimizer, name="adamw"))
    smaller = [] if config.quantize else [adapted, replace(adapted, quantize="int8")]
    for changed in (*smaller, replace(adapted, quantize="int4")):
        if changed == config:
            continue
        subject = replace(run.subject, base=FrozenBase.of(changed, source, run.subject.dtype))
        if found := _leanest(Footprint(subject, changed, run.mesh), devices, room):
            yield found
            return


def _advice(asked: TrainConfig, found: Footprint, room: float) -> str:
    """The search leaves the sample out. It comes back if it has room."""
    config = replace(found.config, sample_tokens=asked.sample_tokens)
    if (sample := replace(found, config=config).sample) > room:
        config, sample = found.config, 0
    before, now = flat_settings(asked), flat_settings(config)
    changed = {key.replace("_", "-"): value for key, value in now.items() if value != before[key]}
    flags = (f"--{key}" if value is True else f"--{key} {value}" for key, value in changed.items())
    return f"{' '.join(flags)} (a peak of {max(found.peak, sample) / GIB:.2f} GiB)"
