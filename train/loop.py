"""The training loop. Step n is dispatched before step n - 1 is read, so the device never waits."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import jax

from jaxattn.errors import InputError
from jaxattn.utils.terminal import say

from .compiling import compile_step, step_inputs
from .config import compiler_options
from .distributed.processes import failing_together, is_leader
from .divergence import DivergenceWatch
from .job import Job
from .optimizer import Weights
from .out_of_memory import VALIDATION_ADVICE, explaining_memory
from .runs.best import BestModel, Validation
from .runs.checkpoints import save_state
from .runs.lock import Claim
from .runs.metrics import SOURCE_LOSS, MetricsLog, Row, Throughput
from .runs.progress import ProgressDisplay
from .runs.tensorboard import TensorBoardLog
from .runs.weights_and_biases import WandbLog
from .step import TrainState


class Loop:
    """Compiles the step when it is made, so that no step's time holds a compilation."""

    state: TrainState

    def __init__(self, job: Job, claim: Claim, step: int) -> None:
        config, batches = job.config, job.batches
        self.step = step
        self.throughput = Throughput(batches.batch_size * batches.length, job.peak_tokens_per_second)
        self.stop_signal: signal.Signals | None = None
        """With several processes it is set from a step's metrics, which all read at the same point."""
        self._own_signal = 0
        self._log: MetricsLog | None = None
        self._log_failure: InputError | None = None
        self._validation_failure: InputError | None = None
        self._job, self._config, self._validation, self._claim = job, config, job.validation, claim
        self._watch = DivergenceWatch(config.loss_scale)
        self._key = jax.random.fold_in(jax.random.key(config.seed), 2**31)  # apart from the weights' keys
        self.program = compile_step(job, self._key)
        self._evaluate = jax.jit(job.learner.evaluate, compiler_options=compiler_options(config))
        self.best = BestModel(job, claim)

    def resume_best(self) -> None:
        """Take over RUN/best. Call it before the state is on the device, since it may load those weights."""
        if self._config.save and self._validation:
            with explaining_memory(VALIDATION_ADVICE):
                self.best.resume(lambda x: self._validate(x | (self._job.frozen_weights or {}))["val_loss"])

    def run(self, state: TrainState) -> None:
        """Train to the last step or until a signal, and save. The buffers of `state` are donated."""
        self.state = jax.block_until_ready(state._replace(copies=self._job.learner.copies_of(state.weights)))
        config, folder = self._config, self._claim.folder
        with self._deferring_signals(), contextlib.ExitStack() as stack:
            with failing_together():
                if is_leader():
                    self._log = stack.enter_context(contextlib.closing(MetricsLog(folder, self.step)))
                    if config.tensorboard:
                        self._log.mirrors.append(TensorBoardLog(folder, self.step))
                    if config.wandb:
                        self._log.mirrors.append(WandbLog(folder, self.step, config))
            display = stack.enter_context(contextlib.closing(ProgressDisplay(self.step, config.steps)))
            stack.callback(self.best.close)
            stopped = False
            while self.step < config.steps and not stopped:
                for row in self._steps_until_pause():
                    self._report(row, display)
                    self._watch.check(row, last=row["step"] == config.steps)
                stopped = self._pause(row.get("val_loss"))
            self.best.wait()

    def _steps_until_pause(self) -> Iterator[Row]:
        """Yield each step's metrics, up to the next validation, save or stop. The device is then idle."""
        self.throughput.restart()
        in_flight = self._send_step()
        while not self._must_pause():
            previous, in_flight = in_flight, self._send_step()
            yield self._read_row(self.step - 1, previous)
        row = self._read_row(self.step, in_flight)
        if self._validation and self._is_due(self._config.eval_every):
            try:
                with explaining_memory(VALIDATION_ADVICE):
                    row |= self._validate(self.state.whole)
            except InputError as error:
                if jax.process_count() > 1:  # the others may be left in a collective, and could not save
                    raise
                self._validation_failure = error
        yield row

    def _report(self, row: Row, display: ProgressDisplay) -> None:
        """Log and show a row. A failure waits for the next pause, where all processes learn of it."""
        if self._log is None or self._log_failure is not None:
            return
        try:
            self._log.write(row)
            display.show(row, self.throughput)
        except InputError as error:
            self._log_failure = error
            self._ask_to_stop(signal.SIGTERM)
        except OSError:  # Ctrl-C also ends the `tee` that reads the output
            self._ask_to_stop(signal.SIGPIPE)

    def _pause(self, val_loss: float | None) -> bool:
        """Save what is due, and say whether the run stops here."""
        config = self._config
        stopping = self.stop_signal is not None or self._validation_failure is not None
        saving = config.save and self._watch.healthy and (stopping or self._is_due(config.save_every))
        with failing_together():
            if self._log_failure is not None:
                raise self._log_failure  # a checkpoint would be ahead of its rows
            if self._log is not None:
                self._claim.check()
                if saving:
                    self._log.sync()
        self.best.wait()  # its failure stops the run now, not at a far-off checkpoint
        if config.save and val_loss is not None:
            self.best.offer(Validation(val_loss, self.step), self.state.weights)
        if saving:
            if stopping:
                with contextlib.suppress(OSError):
                    say(f"Saving step {self.step} before stopping...")
            self.best.wait()  # a resume from this checkpoint would not pass the best step again
            self._save()
        if self._validation_failure is not None:
            raise self._validation_failure
        # A signal that came after `stopping` was read, and finds no save here, gets one more round.
        return stopping or (saving and self.stop_signal is not None)

    def _save(self) -> None:
        """Under tensor parallelism the state changes into its stored form and back: two would not fit."""
        stored = self._job.as_stored(TrainState(self.state.weights, self.state.opt_state), use_up=True)
        save_state(self._claim.folder, self.step, stored, keep=self._config.keep_checkpoints)
        self.state = self._job.place(stored)._replace(copies=self.state.copies, frozen=self.state.frozen)

    def _send_step(self) -> dict[str, jax.Array]:
        self.step += 1
        with self.throughput.sending():
            inputs = step_inputs(self._job, self._key, self.step, self._own_signal)
            self.state, metrics = self.program(self.state, *inputs)
        return metrics

    def _read_row(self, step: int, metrics: dict[str, jax.Array]) -> Row:
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        if number := values.pop("signal", 0):
            self.stop_signal = signal.Signals(number)
        return {"step": step, "loss": values.pop("loss"), **values, **self.throughput.step_finished()}

    def _validate(self, weights: Weights) -> Row:
        """The validation loss, and if there are several sources, each one's."""
        losses = {}
        for source in self._validation:
            results = [self._evaluate(weights, batch) for batch in self._job.validation_batches(source)]
            sums, counts = zip(*jax.device_get(results), strict=True)
            losses[f"{SOURCE_LOSS}{source.name}"] = sum(map(float, sums)) / sum(map(int, counts))
        total = sum(source.weight for source in self._validation)
        mean = sum(x.weight / total * loss for x, loss in zip(self._validation, losses.values(), strict=True))
        return {"val_loss": mean, **(losses if len(self._job.corpus.sources) > 1 else {})}

    def _must_pause(self) -> bool:
        config = self._config
        return (
            self.stop_signal is not None
            or self._is_due(config.eval_every if self._validation else 0)
            or self._is_due(config.save_every if config.save else 0)
        )

    def _is_due(self, every: int) -> bool:
        return self.step == self._config.steps or (every > 0 and self.step % every == 0)

    def _ask_to_stop(self, number: int, frame: object = None) -> None:
        self._own_signal = self._own_signal or number
        if jax.process_count() == 1:
            self.stop_signal = signal.Signals(self._own_signal)

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Note signals for the loop to act on between steps. A repeat cannot cut a save short."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in numbers:
                    stack.callback(signal.signal, number, signal.signal(number, self._ask_to_stop))
            yield
