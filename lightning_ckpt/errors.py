"""What the package raises."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is damaged, or its save never finished."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """Nothing is at the path. Programs written for Lightning's own IO catch FileNotFoundError."""


def damaged(checkpoint: object, detail: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{checkpoint} is damaged: {detail}.")
