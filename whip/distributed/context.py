"""Selects where an experiment's tools, commands and judges run: in this process or on a Dask cluster.

Only user code runs on the cluster. The driver, the store, sampling and model calls stay in this process, so a cluster
changes neither the sample order nor the spending caps.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from whip.errors import WhipError, format_install_hint


@asynccontextmanager
async def use_cluster(address: str | None) -> AsyncIterator[None]:
    """Use the cluster at `address` (a scheduler address or "local") for tasks created in the block. None is a no-op."""
    if address is None:
        yield
        return
    from whip.effects.dispatcher import remote_executor
    from whip.scoring.gauge_set import remote_judge

    try:
        from whip.distributed.client import connect_cluster
    except ImportError as error:
        raise WhipError(f"--cluster needs Dask: {error}", format_install_hint("cluster")) from None
    async with connect_cluster(address) as cluster:
        with remote_judge.set(cluster.run_judge), remote_executor.set(cluster.execute_effect):
            yield
