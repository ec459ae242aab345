"""`python -m stateops`."""

import jax
import pytest

from stateops._cli import check as command
from stateops._ops.ragged_copy import scatter


@pytest.mark.slow
def test_a_sound_installation_passes(capsys):
    assert command.main() == 0
    printed = capsys.readouterr().out
    assert jax.__version__ in printed and "GB/s" in printed
    assert printed.count("sequence_slice") == 7 and printed.count("attend") == 6
    assert ("with XLA in place of cuDNN" in printed) == (jax.default_backend() == "cpu")


@pytest.mark.parametrize(("broken", "part"), [("copy", "result"), ("add", "source's gradient")])
def test_a_wrong_kernel_fails_it(monkeypatch, capsys, broken, part):
    def write(source, destination, segments, action, real=scatter.write):
        n = segments.n.at[-1].add(-(action == broken))
        return real(source, destination, segments._replace(n=n), action)

    monkeypatch.setattr(scatter, "write", write)
    checks = [check for check in command._checks() if "scatter" in check[0]]
    monkeypatch.setattr(command, "_checks", lambda: checks)
    assert command.main() == 1
    assert f"the {part} differs" in capsys.readouterr().out
