import pkgutil
from pathlib import Path

from tvm_memaccess.passes import workarounds


def test_each_module_has_a_file_of_tests_here():
    tested = {path.stem for path in Path(__file__).parent.glob("test_*.py")} - {Path(__file__).stem}
    assert tested == {f"test_{module.name}" for module in pkgutil.iter_modules(workarounds.__path__)}
