"""Compresses large JSON responses with gzip. Event streams and a run's `/wait` are left alone."""

from isal import isal_zlib
from starlette.types import Message, Scope, Send

MIN_BYTES = 16 * 1024
_GZIP = 16 + isal_zlib.MAX_WBITS


def accepts_gzip(scope: Scope) -> bool:
    offered = b",".join(value for name, value in scope["headers"] if name == b"accept-encoding").lower()
    weights = dict(one.partition(b";q=")[::2] for one in offered.replace(b" ", b"").split(b","))
    weight = weights.get(b"gzip", weights.get(b"*", b"0"))
    return not weight or bool(weight.strip(b"0."))


def is_large_json(start: Message) -> bool:
    headers = dict(start["headers"])
    is_json = headers.get(b"content-type", b"").startswith(b"application/json")
    return is_json and int(headers.get(b"content-length", 0)) >= MIN_BYTES and b"content-encoding" not in headers


def compressing(send: Send) -> Send:
    """Wrap `send` so that it gzips the body. Each part leaves as it comes, so nothing waits for the compressor."""
    compressor = isal_zlib.compressobj(1, wbits=_GZIP)

    async def send_compressed(message: Message) -> None:
        if message["type"] == "http.response.start":
            kept = [header for header in message["headers"] if header[0] != b"content-length"]
            message["headers"] = [*kept, (b"content-encoding", b"gzip"), (b"vary", b"accept-encoding")]
        elif message["type"] == "http.response.body":
            end = isal_zlib.Z_SYNC_FLUSH if message.get("more_body") else isal_zlib.Z_FINISH
            message["body"] = compressor.compress(message.get("body", b"")) + compressor.flush(end)
        await send(message)

    return send_compressed
