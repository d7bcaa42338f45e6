"""Interleaves the requests of two jobs to one store, in a chosen order."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from lightning_ckpt.storage.remote.retries import Retries


def interleave(first, second, first_pauses_at, second_pauses_at=None):
    """Runs `first` up to one of its requests, `second` up to one of its own, the rest of `first`, and then the rest.

    Returns for each job whether it made as many requests as that.
    """
    attempt, pauses_at, paused = Retries.attempt, (first_pauses_at, second_pauses_at), [False, False]
    stopped, may_go_on = ([threading.Event(), threading.Event()] for _ in range(2))
    threads, counts = {}, [itertools.count(), itertools.count()]

    def attempt_in_turn(*arguments):
        job = threads.get(threading.current_thread())  # A job's parallel requests count as one step with the last.
        if job is not None and next(counts[job]) == pauses_at[job]:
            paused[job] = True
            stopped[job].set()
            may_go_on[job].wait()
        return attempt(*arguments)

    def run(job, work):
        threads[threading.current_thread()] = job
        try:
            work()
        finally:
            stopped[job].set()

    with mock.patch.object(Retries, "attempt", attempt_in_turn), ThreadPoolExecutor(2) as pool:
        try:
            runs = []
            for job, work in enumerate((first, second)):
                runs.append(pool.submit(run, job, work))
                stopped[job].wait()
            for job in (0, 1):
                may_go_on[job].set()
                runs[job].result()
        finally:
            for event in may_go_on:
                event.set()
    return paused
