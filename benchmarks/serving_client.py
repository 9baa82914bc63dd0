"""Posts each line of stdin to a server at once, and prints the seconds that all took and their tokens.

It runs in a process of its own, and parses only the counts, so that the client is not what is timed.
"""

import asyncio
import re
import sys
import time
import urllib.parse


async def post(url: urllib.parse.SplitResult, body: bytes) -> int:
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)
    answer = await reader.read()
    writer.close()
    if not (count := re.search(rb'"completion_tokens": ?(\d+)', answer)):
        sys.exit(f"The server answered {answer[-300:]!r}.")
    return int(count[1])


async def main(url: str, bodies: list[bytes]) -> None:
    started = time.perf_counter()
    counts = await asyncio.gather(*(post(urllib.parse.urlsplit(url), body) for body in bodies))
    print(time.perf_counter() - started, sum(counts))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.stdin.buffer.readlines()))
