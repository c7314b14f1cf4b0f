import subprocess
import sys

import pytest

SCRIPT = """
import gc
from rlframe.system import garbage
{}
with garbage.importing_torch():
    assert not gc.isenabled()
print(gc.isenabled(), gc.get_freeze_count() > 0)
"""


@pytest.mark.parametrize(("start", "is_frozen"), [("", False), ("garbage.note_own_process()", True)])
def test_only_rlframes_own_process_hides_objects_from_the_collector(start, is_frozen):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(start)], text=True)
    assert output.split() == ["True", str(is_frozen)]
