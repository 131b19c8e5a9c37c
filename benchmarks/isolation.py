"""Running Ultralytics in a process of its own, offline.

Importing it replaces `torch.save`, limits threads and reaches for the network, none of which may
happen to the code that it is compared with.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parent.parent


@contextmanager
def isolation() -> Iterator[Callable[..., str]]:
    """Gives a function that runs Python with its arguments, and returns what that prints."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **os.environ,
            "YOLO_OFFLINE": "1",
            "YOLO_AUTOINSTALL": "0",
            "YOLO_VERBOSE": "0",
            "YOLO_CONFIG_DIR": folder,
            "PYTHONPATH": str(ROOT),
        }

        def python(*arguments: object) -> str:
            command = [sys.executable, *map(str, arguments)]
            done = subprocess.run(
                command, env=environment, cwd=folder, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
            return done.stdout

        yield python


def run_isolated(module: str, *arguments: object) -> str:
    """Run `python -m module` where it may call `import_ultralytics`, and return what it prints."""
    with isolation() as python:
        return python("-m", module, *arguments)


def import_ultralytics() -> ModuleType:
    """Ultralytics without usage reports or font downloads, and with all of torch's threads."""
    import torch

    threads = torch.get_num_threads()
    import ultralytics
    import ultralytics.data.utils
    import ultralytics.utils.torch_utils

    assert ultralytics.__version__ == "8.4.190"
    ultralytics.settings.update(sync=False, tensorboard=False)
    ultralytics.data.utils.check_font = lambda *_: None
    ultralytics.utils.torch_utils.NUM_THREADS = threads
    torch.set_num_threads(threads)
    return ultralytics
