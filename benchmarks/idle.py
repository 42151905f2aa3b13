"""The proxy's memory and CPU usage for 2,000 idle event streams, one per session, on both paths."""

import asyncio
import resource

import services
import uvloop
from load import Connection, Load
from process_metrics import get_anonymous_megabytes, get_cpu_seconds

STREAM_COUNT = 2000
DURATION_SECONDS = 20


async def measure_idle_streams(proxy: services.Service) -> str:
    initial_megabytes, streams = get_anonymous_megabytes(proxy.process), []
    for _ in range(STREAM_COUNT):
        connection = Connection(proxy.url)
        headers = await Load(1, 0, should_delete_session=False).run_session(connection, [])
        streams.append(asyncio.create_task(connection.send_request("GET", headers)))
    await asyncio.sleep(2)
    initial_cpu_seconds = proxy.wait_until_idle()
    await asyncio.sleep(DURATION_SECONDS)
    assert not any(stream.done() for stream in streams)
    kilobytes_per_stream, cpu_fraction = (
        (get_anonymous_megabytes(proxy.process) - initial_megabytes) * 1000 / STREAM_COUNT,
        (get_cpu_seconds(proxy.process) - initial_cpu_seconds) / DURATION_SECONDS,
    )
    return f"{kilobytes_per_stream:.0f} kB each, and {cpu_fraction:.1%} of a core in all"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * STREAM_COUNT, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for path in "--fast", "--no-fast":
        with services.start_origin() as server, services.start_proxy(server, path) as proxy:
            print(path, uvloop.run(measure_idle_streams(proxy)))
