"""The training time that saves cost over a whole fit, the first save included."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy

from benchmarks import disk
from benchmarks.harness import DEVICE, Clock, attempt, can_run_on, on_ranks, print_table, remove, warm_free_memory
from benchmarks.models import Gpt2Shaped, make_trainer
from benchmarks.states import GPT2_SHAPES, TINY, WIDTH, local_tensors
from benchmarks.subjects import Subject, is_installed, subjects

SLEEP_SECONDS = 0.01 if TINY else 0.3
USUAL_STEPS = 4  # So many steps at the end of each interval say what a step costs without a save.
PEERS = ["dcp.async_save, thread", "TorchSnapshot", "torch_checkpointing"]
ONE_DEVICE = ["ours, file, thread", "ours, file, spawn", "stock", "AsyncCheckpointIO", *PEERS]
TWO_RANKS = ["ours, shards, thread", "stock", *PEERS]
STALL_HEADER = ["Later stall / copy", "First stall / copy", "First stall / later stall"]


@dataclass(kw_only=True)
class Job:
    waits: bool  # Whether a step mostly sleeps, as while a GPU works, or multiplies matrices.
    saves: int = 3
    every: int = 8  # The steps from one save to the next.
    shapes: tuple[tuple[int, ...], ...] = tuple(GPT2_SHAPES)


@dataclass(kw_only=True)
class Costs:
    """All are seconds."""

    lost: float  # What training loses to one save.
    step: float
    copy: float
    first_stall: float
    later_stall: float


class Model(Gpt2Shaped):
    def __init__(self, job: Job) -> None:
        super().__init__(job.shapes)
        self.waits, self.factors = job.waits, (torch.rand(1024, WIDTH), torch.rand(WIDTH, 4 * WIDTH))

    def training_step(self, batch: int) -> torch.Tensor:
        if self.waits:
            time.sleep(SLEEP_SECONDS)
        else:
            for _ in range(4):
                torch.mm(*self.factors)
        return super().training_step(batch)


def tensors_in(checkpoint: dict) -> dict:
    return {key: checkpoint[key] for key in ("state_dict", "optimizer_states")}


class Peer:
    """Hands a Trainer's checkpoints to a subject that knows nothing of Lightning, one at a time."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self._path = subject, None

    def save(self, checkpoint: dict, path: str) -> None:
        self.finish()
        self._path = Path(path)
        self.subject.save(tensors_in(checkpoint), self._path)

    def finish(self) -> None:
        if self._path:
            self.subject.finish(self._path)


class PeerIO(TorchCheckpointIO):
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def save_checkpoint(self, checkpoint: dict, path: str, storage_options: object = None) -> None:
        self._peer.save(checkpoint, path)


class PeerStrategy(ModelParallelStrategy):
    """Lightning's own class calls `dcp.save`, and never asks a `CheckpointIO`."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(data_parallel_size=2, tensor_parallel_size=1)
        self._peer = peer

    def save_checkpoint(self, checkpoint: dict, filepath: str, storage_options: object = None) -> None:
        self._peer.save(checkpoint, filepath)


class SyncedIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict, path: str, storage_options: object = None) -> None:
        super().save_checkpoint(checkpoint, path)
        disk.sync(Path(path))


class Stopwatch(L.Callback):
    """Times every subject alike, from outside. Lightning runs it before `ModelCheckpoint`."""

    def __init__(self, peer: Peer | None) -> None:
        self.peer, self.starts, self.ends, self.waits = peer, [], [], []

    def on_train_batch_start(self, trainer: L.Trainer, *_: object) -> None:
        if self.peer and trainer.global_step == 1:  # The optimizer has its state now.
            self.peer.subject.prepare(lambda: tensors_in(trainer._checkpoint_connector.dump_checkpoint()))
        self.starts.append(self.now())

    def on_before_optimizer_step(self, _: L.Trainer, __: L.LightningModule, optimizer: torch.optim.Optimizer) -> None:
        """Times the wait for a copy that has gone on beside the forward and backward pass."""
        start = time.perf_counter()
        len(optimizer.state)  # Ours waits at the first look at this attribute.
        if self.peer:
            self.peer.subject.wait_for_copy()
        self.waits.append(time.perf_counter() - start)

    def on_train_batch_end(self, *_: object) -> None:
        if dist.get_world_size() > 1:  # A real step's collectives would keep the ranks in step too.
            dist.all_reduce(torch.zeros(1))
        self.ends.append(self.now())

    def now(self) -> float:
        if DEVICE == "cuda":  # A copy on a side stream holds no step up, so it is not waited for.
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()


def set_up(key: str, sharded: bool) -> tuple[dict, Peer | None]:
    """Returns the Trainer's options for a subject."""
    strategy = "fsdp2" if sharded else "auto"
    if key == "stock":
        return {"strategy": strategy}, None
    if key == "stock, synced":
        return {"plugins": SyncedIO()}, None
    if key == "AsyncCheckpointIO":
        return {"plugins": AsyncCheckpointIO(SyncedIO())}, None
    subject = subjects(sharded)[key]()
    if key.startswith("ours"):
        return {"strategy": strategy, "plugins": subject.io}, None
    subject.wait_until_started()
    peer = Peer(subject)
    return {"strategy": PeerStrategy(peer)} if sharded else {"plugins": PeerIO(peer)}, peer


def copy_seconds(model: Model) -> float:
    """Times a copy of as much as the weights and Adam's two moments."""
    state = [weight.detach().to(DEVICE, copy=True) for weight in local_tensors(model.state_dict()) * 3]
    copies, clock = [torch.zeros(tensor.shape, pin_memory=DEVICE == "cuda") for tensor in state], Clock()
    for _ in range(4):
        with clock.timing("copy"):
            for copy, tensor in zip(copies, state, strict=True):
                copy.copy_(tensor, non_blocking=True)
    return clock.medians()["copy"]


def fit(key: str, job: Job, directory: Path) -> Costs:
    """All ranks call this together, and the slowest one's stall counts."""
    options, peer = set_up(key, sharded=dist.get_world_size() > 1)
    model, watch, run = Model(job), Stopwatch(peer), directory / "run"
    steps = job.every * (job.saves + 1)
    saving = ModelCheckpoint(run, every_n_train_steps=job.every, save_top_k=-1, save_on_train_epoch_end=False)
    trainer = make_trainer(
        accelerator=DEVICE, max_steps=steps - 1, callbacks=[watch, saving], enable_checkpointing=True, **options
    )
    run.mkdir(exist_ok=True)
    warm_free_memory(3 * sum(weight.nbytes for weight in model.parameters()))
    trainer.fit(model, list(range(steps)))  # It stops before the step that would save once more.
    if peer:
        peer.finish()
    if len(list(run.glob("*.ckpt"))) != job.saves:
        raise RuntimeError(f"{key} has not made {job.saves} checkpoints")
    remove(run)

    starts, ends, waits = (torch.tensor(own, dtype=torch.float64) for own in (watch.starts, watch.ends, watch.waits))
    after_saves = torch.arange(1, job.saves + 1) * job.every
    dist.all_reduce(stalls := starts[after_saves] - ends[after_saves - 1] + waits[after_saves], dist.ReduceOp.MAX)
    # Each interval begins with a save, except the first, in which a subject may prepare for one. An interval's own last
    # steps are its measure, since the machine's speed drifts. The first step, which makes Adam's state, is left out.
    intervals = ends.diff().tensor_split((after_saves - 1).tolist())
    usual = [interval[-USUAL_STEPS:].quantile(0.5).item() for interval in intervals]
    return Costs(
        lost=sum((own - step).sum().item() for own, step in zip(intervals, usual, strict=True)) / job.saves,
        step=statistics.mean(usual),
        copy=copy_seconds(model),
        first_stall=stalls[0].item(),
        later_stall=stalls[1:].mean().item(),
    )


def print_fits(title: str, results: dict[str, dict[str, Costs | None]]) -> None:
    """`results` has each subject's costs for each kind of step. The stalls are those of the last kind."""
    kinds, finished = list(results["stock"]), {key: own for key, own in results.items() if all(own.values())}
    copy = statistics.median(own[kinds[-1]].copy for own in finished.values())
    rows = []
    for key, own in results.items():
        if key not in finished:
            rows.append([key, "failed"])
            continue
        row, last = [key], own[kinds[-1]]
        for kind in kinds:
            row += [f"{own[kind].lost:.2f} s", own[kind].lost / results["stock"][kind].lost]
        rows.append([*row, last.later_stall / copy, last.first_stall / copy, last.first_stall / last.later_stall])
    steps = " and ".join(f"a {kind} step {results['stock'][kind].step:.2f} s" for kind in kinds)
    header = ["", *(name for kind in kinds for name in (f"Lost a save, {kind}", "Against stock")), *STALL_HEADER]
    print_table(f"{title} The copy took {copy:.3f} s, {steps}.", header, rows)


def compare(ranks: int, keys: list[str], jobs: dict[str, Job], directory: Path) -> dict[str, dict[str, Costs | None]]:
    results = {}
    for number, key in enumerate(filter(is_installed, keys)):
        (place := directory / str(number)).mkdir()  # A peer that fails leaves its files behind.
        results[key] = {kind: attempt(key, on_ranks, ranks, fit, key, job, place) for kind, job in jobs.items()}
    return results


def run(directory: Path) -> None:
    jobs = {"CPU-bound": Job(waits=False), "waiting": Job(waits=True)}
    print_fits(f"A fit of state A with {Job.saves} saves.", compare(1, ONE_DEVICE, jobs, directory))


def run_sharded(directory: Path) -> None:
    if can_run_on(2):
        results = compare(2, TWO_RANKS, {"waiting": Job(waits=True)}, directory)
        print_fits(f"A fit of state A on two FSDP2 ranks, with {Job.saves} saves.", results)
