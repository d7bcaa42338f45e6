"""The writers that put a rank's tensors into its files. Both are `WriteTensors` functions for `Commit.write`."""

from dataclasses import dataclass

from lightning_ckpt.engine.commit import PathOf
from lightning_ckpt.engine.plan import SavePlan
from lightning_ckpt.engine.snapshot import Snapshot
from lightning_ckpt.engine.staging import PlannedFile, pieces_of
from lightning_ckpt.engine.writer_process import WriterProcess
from lightning_ckpt.formats.file_layout import FileLayout, WriteItem, WrittenFile, stream_file
from lightning_ckpt.formats.pipeline import write_files
from lightning_ckpt.formats.torch_zip.layout import ZipLayout


@dataclass(frozen=True, kw_only=True)
class SnapshotWriter:
    """Writes from the snapshot. If the snapshot is still being staged, the writer follows its watermark.

    Attributes:
        process: The writer process, or None to write in this process.
        threads: How many writes to keep in flight.
    """

    snapshot: Snapshot
    process: WriterProcess | None
    threads: int

    def __call__(self, plan: SavePlan, path_of: PathOf) -> dict[str, WrittenFile]:
        """Writes the files, or raises the error with which the snapshot has failed."""
        files, buffer, watermark = self.snapshot.files, self.snapshot.buffer, self.snapshot.watermark
        items = [WriteItem(path_of(file.name), _completed(file.file_layout, plan), file.start) for file in files]
        if self.process is not None and buffer is not None and items:
            written = self.process.write(buffer.descriptor, items, self.threads, watermark)
        else:
            written = write_files(buffer.view if buffer else memoryview(b""), items, self.threads, watermark)
        return dict(zip((file.name for file in files), written, strict=True))


@dataclass(frozen=True)
class StreamingWriter:
    """Writes straight from the live tensors, piece by piece, so only the training thread may call it."""

    files: list[PlannedFile]

    def __call__(self, plan: SavePlan, path_of: PathOf) -> dict[str, WrittenFile]:
        """Writes the files."""

        def write(file: PlannedFile) -> WrittenFile:
            file_layout = _completed(file.file_layout, plan)
            return stream_file(path_of(file.name), file_layout, lambda position: pieces_of(file.tensors[position]))

        return {file.name: write(file) for file in self.files}


def _completed(file_layout: FileLayout, plan: SavePlan) -> FileLayout:
    """Adds the skeleton to a single file's layout. A shard directory keeps the skeleton in a separate file."""
    if plan.layout == "file" and isinstance(file_layout, ZipLayout):
        return file_layout.with_records(plan.skeleton.records())
    return file_layout
