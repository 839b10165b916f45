"""Streams that never end by themselves."""

from contextlib import contextmanager

from tests.helpers import events_of


class _Lines:
    """A response for `events_of`, which expects a name and a number: here an id is text, and may stand alone."""

    def __init__(self, response):
        self.status_code, self.read, self._response, self.last_id = response.status_code, response.read, response, None

    def iter_lines(self):
        for line in self._response.iter_lines():
            if line.startswith("id: "):
                self.last_id = line.removeprefix("id: ")
            else:
                yield line


class Listener:
    def __init__(self, response):
        self.headers, self._lines = response.headers, _Lines(response)
        self._events = events_of(self._lines)

    def __iter__(self):
        for event in self._events:
            event.id = self._lines.last_id
            yield event

    def until(self, is_last, times=1):
        events = []
        for event in self:
            events.append(event)
            times -= bool(is_last(event))
            if not times:
                return events
        raise AssertionError(f"the stream ended after {events}")


@contextmanager
def listening(user, method, path, **request):
    with user.http.stream(method, path, **request) as response:
        assert response.status_code == 200, response.read()
        yield Listener(response)
