"""A loopback proxy that makes every round trip longer. Run it as `python -m benchmarks.proxy TARGET`."""

import asyncio
import selectors
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

_HOST = "127.0.0.1"


@contextmanager
def delayed(port: int, milliseconds: float) -> Iterator[int]:
    """The port of a proxy in a process of its own, where the load cannot hold its timers up."""
    command = [sys.executable, __file__, str(port), "--milliseconds", str(milliseconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline())
        finally:
            process.terminate()


async def _forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, seconds: float) -> None:
    """Reading goes on during a delay, as on a long wire."""
    loop = asyncio.get_running_loop()

    def deliver(data: bytes) -> None:
        if not sink.is_closing():
            sink.write(data)

    with suppress(ConnectionError):
        while data := await source.read(1 << 20):
            if seconds:
                loop.call_later(seconds, deliver, data)
            else:
                deliver(data)
    loop.call_later(seconds, sink.close)


async def _serve(target: str, port: int, delay: float, lifetime: float) -> None:
    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            from_server, to_server = await (
                asyncio.open_connection(_HOST, int(target))
                if target.isdecimal()
                else asyncio.open_unix_connection(target)
            )
        except OSError as error:
            click.echo(f"Cannot reach {target}: {error}", err=True)
            to_client.close()
            return
        await asyncio.gather(_forward(from_client, to_server, 0), _forward(from_server, to_client, delay))

    server = await asyncio.start_server(relay, _HOST, port)
    click.echo(server.sockets[0].getsockname()[1])
    await asyncio.sleep(lifetime)


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 picks a free one.")
@click.option("--milliseconds", type=click.FloatRange(0), default=2, help="Added to each round trip.")
@click.option("--lifetime", type=click.FloatRange(0), default=3600, help="Seconds until it stops.")
def main(target: str, port: int, milliseconds: float, lifetime: float) -> None:
    """Prints its port, and forwards to TARGET: a port of 127.0.0.1, or the path of a Unix socket."""
    # epoll would round each wait up to a whole millisecond.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        runner.run(_serve(target, port, milliseconds / 1000, lifetime))


if __name__ == "__main__":
    main()
