"""Install the stand-in in a process whose parent has it. It then takes this module's place."""

import json
import os

from opweld.onnxruntime.hook import VARIABLE, install

install(**json.loads(os.environ.get(VARIABLE, "{}")))
