"""Sends a script's requests to one server, and keeps what comes back under the name of each step."""

import json

from tests.helpers import eventually

HEADERS = ("content-location", "location", "x-pagination-next", "x-pagination-total")


def frames_of(response):
    for block in response.read().decode().replace("\r", "").split("\n\n"):
        if fields := dict(line.split(": ", 1) for line in block.splitlines() if not line.startswith(":")):
            yield fields


class Player:
    def __init__(self, http, effects, tag):
        self.http, self.effects, self.tag, self.seen = http, effects, tag, {}
        self.job = {"tag": tag}

    def see(self, step, method, path, body=None, **options):
        """Sends a request and, unless `step` is None, records the answer under that name."""
        with self.http.stream(method, path, json=body, **options) as response:
            kind = response.headers.get("content-type", "").partition(";")[0]
            if kind == "text/event-stream":
                events = list(frames_of(response))
                content = [{event["event"]: json.loads(event["data"])} for event in events]
                self.event_ids = [event.get("id") for event in events]
            else:
                response.read()
                content = response.json() if kind == "application/json" else response.text
        answer = {"http status": response.status_code}
        if response.is_success:
            answer |= {"body": content} | {name: response.headers[name] for name in HEADERS if name in response.headers}
        else:
            answer["refusal"] = content
        if step:
            assert step not in self.seen
            self.seen[step] = answer
        else:
            assert response.is_success, content
        return content

    def get(self, step, path, **params):
        return self.see(step, "GET", path, params=params)

    def post(self, step, path, **body):
        return self.see(step, "POST", path, body)

    def thread(self, **body):
        return "/threads/" + self.post(None, "/threads", **body)["thread_id"]

    def run(self, step, thread, graph, input=None, route="/wait", **body):
        return self.post(step, f"{thread}/runs{route}", assistant_id=graph, input=input, **body)

    def start(self, step, thread, graph, input=None, **body):
        return f"{thread}/runs/" + self.run(step, thread, graph, input, "", **body)["run_id"]

    def held_run(self, thread):
        """A run that is in its second node, with the first one saved, until `release`."""
        self.effects.hold(self.tag)
        run = self.start(None, thread, "steps", self.job, durability="sync")
        self.effects.reach(self.tag, "second")
        return run

    def release(self):
        self.effects.release(self.tag)

    def look(self, step, thread):
        eventually(lambda: not {"pending", "running"} & {run["status"] for run in self.get(None, f"{thread}/runs")})
        eventually(lambda: self.get(None, thread)["status"] != "busy")
        self.get(f"{step} thread", thread)
        self.get(f"{step} runs", f"{thread}/runs", select=["status", "multitask_strategy"])
        return self.get(f"{step} state", f"{thread}/state")
