"""magika tells the types of 200 files."""

import json
from pathlib import Path

from magika import Magika

files = sorted(Path(json.__file__).parents[1].glob("*/*.py"))[:200]
print(json.dumps([[str(r.output.label), r.score] for r in Magika().identify_paths(files)]))
