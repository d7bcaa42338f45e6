"""The servers' side of `s3.Faults`. They run as scripts beside this file, so that they import nothing heavy."""

import json
import re
import threading


class Orders:
    def __init__(self, directory):
        self.directory, self.uses, self.lock = directory, {}, threading.Lock()

    def fault_for(self, request):
        """An order names the requests that it hits, and how many. Once the store has vanished, it hits all."""
        order = json.loads((self.directory / "fault.json").read_text())
        if not order:
            return None
        with self.lock:
            used = self.uses.get(order["id"], 0)
            if not (re.search(order["match"], request) or (used and order["fault"] == "vanish")):
                return None
            self.uses[order["id"]] = used + 1
        return order["fault"] if used < order["times"] else None

    def log(self, **entry):
        with self.lock, open(self.directory / "log.jsonl", "a") as log:
            print(json.dumps(entry), file=log)
