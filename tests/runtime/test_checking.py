"""In the checking mode, an access outside its buffer is not made, and is an internal error."""

from dataclasses import dataclass

import numpy as np
import pytest

import opweld
from opweld.errors import InternalError, InvalidError
from opweld.jit.lanes import ramp
from opweld.jit.nontemporal import store_nontemporal
from opweld.jit.target import host
from opweld.jit.values import const
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.kernel import Kernel
from opweld.runtime.schedule import Schedule
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import f32, s32
from opweld.tensor.memory import Buffer

AT = Symbol("at")
ELEMENTS = 16


def lanes_2_and_3():
    return (ramp(8, s32) >= 2) & (ramp(8, s32) <= 3)


# Each access, with the first and the last element that it touches, counted from its pointer.
ACCESSES = {
    "load": (lambda p: p.load(), 0, 0),
    "vector load": (lambda p: p.load(5), 0, 4),
    "masked load": (lambda p: p.load(8, lanes_2_and_3()), 2, 3),
    "gather": (lambda p: p.gather([0, 7, 3]), 0, 7),
    "masked gather": (lambda p: p.gather(list(range(8)), lanes_2_and_3()), 2, 3),
    "store": (lambda p: p.store(const(1, f32, 8)), 0, 7),
    "masked store": (lambda p: p.store(const(1, f32, 8), lanes_2_and_3()), 2, 3),
    "scatter": (lambda p: p.scatter([0, 7], const(1, f32, 2)), 0, 7),
    "masked scatter": (lambda p: p.scatter([*range(8)], const(1, f32, 8), lanes_2_and_3()), 2, 3),
    "non-temporal store": (lambda p: store_nontemporal(p, const(1, s32)), 0, 0),
}


@dataclass(frozen=True)
class Touch(Kernel):
    """One access, `AT` elements into the buffer or, with none, into scratch memory."""

    access: str
    buffer: Buffer | None
    at: Symbol = AT
    tasks = 4
    scratch_bytes = 4 * ELEMENTS

    def describe(self):
        return self.access

    def emit(self, frame, task):
        start = frame.pointer(self.buffer, f32) if self.buffer else frame.scratch.cast(f32)
        ACCESSES[self.access][0](start + frame.value(self.at))


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "1")


@pytest.mark.parametrize("access", ACCESSES)
def test_every_access_is_checked_to_the_element(access):
    _, first, last = ACCESSES[access]
    buffer, memory = Buffer("external", 4 * ELEMENTS), aligned_bytes(12 * ELEMENTS).view("f4")
    schedule, addresses = Schedule([Touch(access, buffer)], [buffer], host(), 2), [0]
    memory[:], addresses[0] = 0, address_of(memory[ELEMENTS:])
    verb = "read" if "load" in access or "gather" in access else "write"
    for at in (-first - 1, ELEMENTS - last, 1 << 40, -(1 << 40)):
        with pytest.raises(InternalError, match=f"Touch '{access}' was about to {verb}"):
            schedule.run(addresses, {AT: at})
    for at in (-first, ELEMENTS - last - 1):
        schedule.run(addresses, {AT: at})
    assert not memory[:ELEMENTS].any()
    assert not memory[2 * ELEMENTS :].any()


@pytest.mark.parametrize(
    ("buffer", "name"),
    [
        (Buffer("temporary", 4 * ELEMENTS), "temporary buffer"),
        (Buffer("constant", 4 * ELEMENTS, np.zeros(ELEMENTS, "f4")), "constant buffer"),
        (None, "scratch memory"),
    ],
)
def test_a_miss_inside_the_arena_names_its_kernel_and_buffer(buffer, name):
    roomy = Buffer("temporary", 1 << 16)
    schedule = Schedule([Touch("store", roomy), Touch("load", buffer)], [], host(), 2)
    with pytest.raises(InternalError, match=f"'load' .* bytes 64 to 67 of its {name} of 64 bytes"):
        schedule.run([], {AT: ELEMENTS})


def test_no_check_is_generated_when_it_is_off(monkeypatch):
    kernel = Touch("store", Buffer("temporary", 64))
    assert "icmp" in kernel.source(host()).text
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "0")
    assert "icmp" not in kernel.source(host()).text
    assert kernel.parameters(host()) == kernel.arguments


def test_a_bad_index_is_still_the_callers_error():
    graph = opweld.Graph()
    graph.output("y", opweld.ops.Gather(axis=0)(np.ones(4, "f4"), graph.input("i", ("n",), "s64")))
    with pytest.raises(InvalidError, match="input 'i'"):
        opweld.compile(graph).run({"i": [0, 4]})


def test_the_setting_is_0_or_1(monkeypatch):
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "yes")
    with pytest.raises(InvalidError, match="OPWELD_CHECK_BOUNDS is 'yes'"):
        host()
