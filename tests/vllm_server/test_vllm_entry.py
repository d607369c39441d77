"""What installing commlib does to vLLM, and whether the fake is true to vLLM's interface."""

import inspect
import sys
from importlib import import_module
from importlib.metadata import entry_points

import fake_vllm
import jobs
import pytest
from vllm_servers import ENVIRONMENT, IS_REAL

import commlib_vllm


@pytest.mark.job
def test_neither_side_imports_the_other(tmp_path):
    (tmp_path / "vllm.py").write_text("")
    code = """if True:
        import sys
        before = set(sys.modules)
        import commlib_vllm
        assert set(sys.modules) - before <= {"commlib_vllm", "contextlib"}
        from commlib import weights
        assert "vllm" not in sys.modules
        commlib_vllm.register()  # in a vLLM that has no engines
        assert "vllm" in sys.modules
    """
    result = jobs.run([sys.executable, "-c", code], {"PYTHONPATH": str(tmp_path)})
    assert result.code == 0, result.output


def test_another_vllm_is_told_which_versions_are_known(monkeypatch):
    for name, module in fake_vllm.modules("0.37.1").items():
        monkeypatch.setitem(sys.modules, name, module)
    [entry] = entry_points(group="vllm.general_plugins", name="commlib")
    for _ in range(2):  # as vLLM may
        entry.load()()
    with pytest.raises(RuntimeError, match=r"knows vLLM 0\.36, but this is vLLM 0\.37\.1"):
        getattr(commlib_vllm, fake_vllm.ENGINES["commlib"][1])


@pytest.mark.skipif(not IS_REAL, reason="scripts/vllm-check runs it, on vLLM itself")
class TestOnVllm:
    def test_the_fake_has_vllms_signatures(self):
        def required(function):
            parameters = inspect.signature(function).parameters.values()
            return [each.name for each in parameters if each.default is each.empty]

        for module, members in fake_vllm.MODULES.items():
            for fake in members:
                real = getattr(import_module(module), fake.__name__)
                assert required(fake) == required(real), fake
                for name in vars(fake) if isinstance(fake, type) else ():
                    if not name.startswith("_"):
                        assert required(getattr(fake, name)) == required(getattr(real, name)), name

    def test_the_entry_point_adds_no_import_to_a_server(self):
        code = """if True:
            import sys
            import vllm.v1.engine.async_llm
            before = set(sys.modules)
            import commlib_vllm
            commlib_vllm.register()
            assert set(sys.modules) - before <= {"commlib_vllm"} and "commlib" not in sys.modules
        """
        result = jobs.run([sys.executable, "-c", code], ENVIRONMENT, deadline=300)
        assert result.code == 0, result.output
