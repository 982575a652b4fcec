"""conda_create.py PREFIX SPEC...: installs conda-forge packages with py-rattler, on a machine that has no conda."""

import asyncio
import sys

import rattler


async def create(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(create(sys.argv[1], sys.argv[2:]))
