"""Ctrl-C and exits on a real GPU. Each runs in a process of its own, as a fault would crash that."""

import pytest
import zoo
from support import ROOT, output_of, script

pytestmark = pytest.mark.gpu


def run(folder, name, code, first=""):
    (folder / "e").write_bytes(zoo.plan(name))
    start = f"""
        {first}
        import sys, trtsafe, numpy
        sys.path += {[str(ROOT / "tests" / each) for each in ("gpu", "runtime")]}
        from interrupts import answers, at_each_step
        from zoo import dense
        engine, x = trtsafe.load("e", allow_host_code={bool(zoo.PREBUILT)}), numpy.ones((2, 64), "float32")
    """
    return output_of(script(folder, start + code, cwd=folder))


@pytest.mark.parametrize("name", ["dynamic", "unshared"])
@pytest.mark.parametrize(("work", "stride"), [("engine(x)", 1), ("list(engine.map([x] * 3))", 7)])
def test_the_engine_works_after_ctrl_c_at_any_step(tmp_path, name, work, stride):
    code = f"""
        trtsafe.runtime.layout.HOST_BOUND_SECONDS, kept = 0, []
        for interrupt in at_each_step(lambda: {work}, {stride}):
            kept.append(interrupt)
            assert answers(lambda: [numpy.testing.assert_allclose(engine(x), dense(x), atol=1e-4) for _ in range(3)])
        print(len(kept))
    """
    assert int(run(tmp_path, name, code)) > 15


def test_a_call_from_an_exit_function_that_was_registered_first(tmp_path):
    first = "import atexit; atexit.register(lambda: print(numpy.allclose(engine(x), dense(x), atol=1e-4)))"
    assert run(tmp_path, "dynamic", "\n        engine(x)", first) == "True\n"
