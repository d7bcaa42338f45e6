"""Train an FP8 Qwen3 on two CPU ranks, kill it in the middle of a save, resume, and compare the losses.

python -m examples.demo
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, EPOCHS, FATAL_SAVE = 2, 6, 2


def train(root: Path, run: str) -> None:
    """Runs one rank of the run called "uninterrupted", "killed" or "resumed"."""
    import lightning as L
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
    from lightning.pytorch.profilers import SimpleProfiler
    from lightning.pytorch.strategies import ModelParallelStrategy

    from examples.fp8_qwen3 import Qwen3
    from lightning_ckpt import SafeCheckpointIO

    losses, profiler, saves = {}, SimpleProfiler(), run != "uninterrupted"

    def report(trainer: L.Trainer, module: Qwen3, outputs: dict, *_: object) -> None:
        losses[trainer.global_step] = outputs["loss"].item()
        write_report(trainer)

    def write_report(trainer: L.Trainer, *_: object) -> None:
        if trainer.is_global_zero:
            stalls = profiler.recorded_durations.get("save_checkpoint", [])
            (root / "report.part").write_text(json.dumps({"losses": losses, "stalls": stalls}))
            (root / "report.part").replace(root / f"{run}.json")

    if run == "killed" and os.environ["RANK"] == "0":
        die_during_a_save()
    trainer = L.Trainer(
        plugins=[SafeCheckpointIO()] if saves else None,  # This line turns the plugin on.
        callbacks=[
            LambdaCallback(on_train_batch_end=report, on_train_end=write_report),
            *([ModelCheckpoint(root / "checkpoints", "{step}", every_n_train_steps=3)] if saves else []),
        ],
        strategy=ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1),
        accelerator="cpu",
        devices=RANKS,
        max_epochs=EPOCHS,
        profiler=profiler,
        logger=False,
        enable_checkpointing=saves,
        enable_progress_bar=False,
    )
    newest = max(root.glob("checkpoints/*.ckpt"), key=os.path.getmtime) if run == "resumed" else None
    # The resumed run starts from other random weights, so only the checkpoint can make its losses match.
    trainer.fit(Qwen3(width=256, layers=4, noisy=True, seed=1 if newest else 0), ckpt_path=newest)


def die_during_a_save() -> None:
    """Kills this rank during save number FATAL_SAVE, when it is about to write the second of its two tensor files."""
    opened = []

    def watch(event: str, arguments: tuple) -> None:
        if event == "open" and str(arguments[0]).endswith(".safetensors"):
            opened.append(arguments[0])
            if len(opened) == 2 * FATAL_SAVE:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def launch(root: Path, run: str) -> dict:
    """Runs the ranks and returns their report. Like a cluster's scheduler, it kills all ranks when one dies."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    log = root / f"{run}.log"
    with log.open("w") as output:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "examples.demo", str(root), run],
                env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            for rank in range(RANKS)
        ]
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.02)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    if ranks[0].returncode != (-signal.SIGKILL if run == "killed" else 0):
        sys.exit(f"{log.read_text()}\nThe {run} run ended unexpectedly, with the exit codes {codes}.")
    for line in log.read_text().splitlines():
        if line.startswith("lightning_ckpt: mode"):
            print(f"   {line}")
    return json.loads((root / f"{run}.json").read_text())


def main(root: Path) -> int:
    print(
        f"1. Training an FP8 Qwen3 with dropout and shuffling under FSDP2 on {RANKS} CPU ranks, as a reference.",
        flush=True,
    )
    reference = launch(root, "uninterrupted")["losses"]
    print(f"2. Training it again with the plugin, and sending SIGKILL during save {FATAL_SAVE}.", flush=True)
    killed = launch(root, "killed")
    for path in sorted(filter(Path.is_dir, (root / "checkpoints").iterdir())):
        size = sum(file.stat().st_size for file in path.rglob("*")) / 1e6
        print(f"   Left on disk: {path.name} ({size:.0f} MB, {'whole' if path.suffix == '.ckpt' else 'unfinished'})")
    print("3. Resuming.", flush=True)
    resumed = launch(root, "resumed")

    print(f"\n{'step':>4}  {'uninterrupted':>13}  {'killed':>13}  {'resumed':>13}")
    for step, loss in reference.items():
        cells = [f"{run['losses'][step]:.9f}" if step in run["losses"] else "" for run in (killed, resumed)]
        print(f"{step:>4}  {loss:>13.9f}  {cells[0]:>13}  {cells[1]:>13}".rstrip())
    print("\nHow long each save stalled training (a run's first save also makes the plan and sets up the buffer):")
    for name, run in (("killed", killed), ("resumed", resumed)):
        print(f"{name:>9}: " + ", ".join(f"{1000 * stall:.0f} ms" for stall in run["stalls"]))
    losses = [item for run in (killed, resumed) for item in run["losses"].items()]
    exact = dict(losses).keys() == reference.keys() and all(loss == reference[step] for step, loss in losses)
    print("\nThe resumed losses " + ("equal the uninterrupted ones bit for bit." if exact else "DIFFER."))
    return 0 if exact else 1


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]), sys.argv[2])
    else:
        with tempfile.TemporaryDirectory(prefix="lightning-ckpt-demo-") as directory:
            sys.exit(main(Path(directory)))
