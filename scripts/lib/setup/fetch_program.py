# /// script
# dependencies = ["py-rattler>=0.30,<0.31"]
# ///
"""`uv run fetch_program.py SPEC FOLDER` installs a conda-forge program, with all that it needs."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def fetch(spec: str, folder: str) -> None:
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(*sys.argv[1:]))
    os._exit(0)  # The client's threads can crash an interpreter that is shutting down.
