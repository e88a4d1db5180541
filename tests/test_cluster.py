"""The Dask example, on a cluster of two local processes."""

import logging

import dask
import numpy as np
from dask.distributed import Client

import opweld
from examples.dask_batch import predict
from tests.helpers import build, normal


def test_each_worker_compiles_once():
    def count_compiles():
        log = logging.getLogger("opweld")
        log.setLevel(logging.INFO)
        log.compiles = []
        log.addFilter(lambda record: log.compiles.append(record.getMessage()))

    weights = normal(32, 8)
    program = opweld.compile(build(lambda x: x @ weights, normal(1, 32), shapes=[("n", 32)])[0])
    batches = [{"x0": normal(rows, 32)} for rows in range(1, 25)]
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    drops_copies = {"distributed.scheduler.active-memory-manager.interval": "1ms"}
    with dask.config.set(drops_copies), Client(n_workers=2, **local) as client:
        client.run(count_compiles)
        results = predict(client, program, batches)
        compiles = client.run(lambda: logging.getLogger("opweld").compiles)
    assert [sum(m.startswith("compiled") for m in said) for said in compiles.values()] == [1, 1]
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_array_equal(result["y0"], program.run(batch)["y0"])
