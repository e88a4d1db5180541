"""A graph of operations as one program, with no partitions for the caller to run."""

from collections.abc import Mapping

from opweld.compiler.pipeline import bind_constants
from opweld.errors import UnsupportedError
from opweld.frontends.onednn.buffers import is_flat
from opweld.frontends.onednn.importer import import_listing, input_type
from opweld.frontends.onednn.listing import Listing
from opweld.frontends.onednn.operation import attribute_inputs, type_of
from opweld.ir.graph import Graph, Key, TensorType
from opweld.tensor.dims import Shape, Symbol
from opweld.tensor.dtypes import Array, f32


def import_whole(
    listing: Listing, constants: Mapping[Key, object], shapes: Mapping[Key, Shape] | None = None
) -> Graph:
    for id in (*listing.inputs, *listing.outputs):
        if is_flat(tensor := listing.tensors[id]):
            raise UnsupportedError(f"only a partition can have a port like '{tensor}'")
    return import_listing(listing, constants, shapes)


def is_open(listing: Listing) -> bool:
    """Whether it leaves a size or an attribute to each run."""
    unsized = any(None in (listing.tensors[id].shape or ()) for id in listing.inputs)
    return unsized or any(map(attribute_inputs, listing.ops))


class Template:
    """Imports the graph again for a run that its general program does not cover."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.inputs: dict[Key, TensorType] = {
            id: input_type(listing.tensors[id]) for id in listing.inputs
        }

    @property
    def outputs(self) -> dict[Key, TensorType]:
        tensors = (self._listing.tensors[id] for id in self._listing.outputs)
        return {t.id: type_of(t) or TensorType(t.dtype or f32, (Symbol("..."),)) for t in tensors}

    def graph(self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array]) -> Graph:
        return bind_constants(import_whole(self._listing, values, shapes), values)

    def release(self) -> None:
        """It holds no weights."""
