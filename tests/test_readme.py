import re
from pathlib import Path


def test_snippet_pulls_the_fakes_towards_the_data():
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["value"] > 0.1 and names["gradient"] < 0
