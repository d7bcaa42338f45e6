"""Errors that cannot leave the writer process as they are. That process imports this, so it must not need torch."""

import threading


class HoldsALockError(Exception):
    def __init__(self, message):
        super().__init__(message)
        self.lock = threading.Lock()


class NeedsTwoArgumentsError(Exception):
    def __init__(self, article, noun):
        super().__init__(f"{article} {noun}")


ERRORS = {
    "cannot be pickled": lambda: HoldsALockError("the cause"),
    "cannot be unpickled": lambda: NeedsTwoArgumentsError("the", "cause"),
    "is no Exception": lambda: SystemExit("the cause"),
}


class FailingLayout:
    offsets = ()

    def __init__(self, kind):
        self.kind = kind

    @property
    def size(self):
        raise ERRORS[self.kind]()
