"""Batch inference on a Dask cluster: `python -m examples.dask_batch MODEL.onnx INPUTS.npz...`

A pickled program carries its model, so workers need no shared disk. Each compiles it once, for its
own CPU.
"""

import sys
from uuid import uuid4

import numpy as np
from dask.distributed import Client, WorkerPlugin, get_worker

import opweld


class Holder(WorkerPlugin):
    """Keeps a program on each worker. Dask may drop a scattered copy, which then compiles again."""

    def __init__(self, program):
        self.program = program


def predict(client, program, batches):
    """The outputs for each batch of inputs, in order."""
    name = f"opweld-{uuid4()}"
    client.register_plugin(Holder(program), name)
    try:
        return client.gather(client.map(run, batches, holder=name, pure=False))
    finally:
        client.unregister_worker_plugin(name)


def run(batch, holder):
    return get_worker().plugins[holder].program.run(batch)


def main(model, *files):
    batches = [dict(np.load(file)) for file in files]
    # For a real cluster, give its scheduler's address: Client("tcp://scheduler:8786").
    with Client(host="127.0.0.1", dashboard_address=None, threads_per_worker=1) as client:
        for file, outputs in zip(
            files, predict(client, opweld.compile(model), batches), strict=True
        ):
            print(file, {name: array.shape for name, array in outputs.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
