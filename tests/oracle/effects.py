"""The file in which a scenario's nodes say what they did and as whom, and a fuse that makes one of them go wrong."""

import asyncio
import json
import os
import signal
from pathlib import Path

from langgraph.config import get_config, get_store


async def read_memory():
    store = get_store()
    item = store and await store.aget(("notes",), "private")
    return item.value["text"] if item else None


class EffectLog:
    def __init__(self, folder, seed):
        self._file, self._fuse, self._hold = (Path(folder) / f"{seed}.{end}" for end in ("effects", "fuse", "hold"))

    def read(self):
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        return [json.loads(line) for line in lines]

    async def record(self, what, site, amount, *, concurrent, remember=True):
        memory = await read_memory() if remember else None
        given, fault = get_config()["configurable"], self._blow(what)
        effect = {"what": what, "site": site, "amount": amount, "memory": memory, "fault": fault}
        effect |= {"concurrent": concurrent, "task": given["__pregel_task_id"]}
        names = ("thread_id", "run_id", "user_id", "approved_by", "account", "api_key")
        effect |= {name: given.get(name) for name in names}
        with self._file.open("a") as file:
            file.write(json.dumps(effect, default=str) + "\n")
        if fault == "fail":
            raise RuntimeError("the bank is down")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)  # from inside, so that it comes at the same point in every replay
        while fault and self._hold.exists():
            await asyncio.sleep(0.02)

    def is_first(self, name):
        seen = self._file.with_suffix(f".{name}.seen")
        first = not seen.exists()
        seen.touch()
        return first

    def arm(self, fault, after):
        """The fault strikes at the next payment, or once `after` more effects have been recorded."""
        self._hold.touch()
        self._fuse.write_text(json.dumps([fault, len(self.read()) + after]))

    def disarm(self):
        self._fuse.unlink(missing_ok=True)
        self._hold.unlink(missing_ok=True)

    def _blow(self, what):
        try:
            fault, position = json.loads(self._fuse.read_text())
        except FileNotFoundError, ValueError:
            return None
        if what != "pay" and len(self.read()) < position:
            return None
        self._fuse.unlink(missing_ok=True)
        return fault
