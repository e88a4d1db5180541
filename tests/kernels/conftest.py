import pytest

from opweld.runtime.link import Linker


@pytest.fixture(scope="module")
def linked():
    """The kernels of the program that was compiled last. A program does not keep them itself."""
    kernels, link = [], Linker.link

    def recording(linker, own, *rest):
        kernels[:] = own
        return link(linker, own, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Linker, "link", recording)
        yield kernels
