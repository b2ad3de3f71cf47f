import re
import subprocess
import sys
from pathlib import Path

import logs


def test_the_code_on_the_gluon_page_runs():
    page = Path(__file__).parents[2] / "docs" / "gluon.md"
    (code,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "finite_difference" in output.stdout
    assert output.stderr.count(" 0 alerts") == 2
    for run in "loop", "estimator":
        assert set(logs.scalars(Path("runs", run))["gradwatch/coverage"].values()) == {1}
