"""A Dask cluster for tests. Its workers are threads, which start at once, but all messages are pickled."""

import logging
from contextlib import contextmanager

from distributed import LocalCluster


@contextmanager
def start_cluster(worker_count=2):
    """Yield a cluster of single-thread workers on the loopback interface."""
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "scheduler_port": 0}
    with LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=None,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
        **options,
    ) as cluster:
        yield cluster
