import shutil

import pytest
import torch

from benchmarks.isolation import run_isolated


@pytest.fixture(scope="session")
def oracle_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    run_isolated("tests.parity.oracle", folder, "random")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session", params=[*"nsmlx", "coco"])
def answers(request, tmp_path_factory):
    """What Ultralytics says of a randomised model of each size, and of the COCO-trained one."""
    if request.param == "coco":
        weights, assets = map(request.getfixturevalue, ("coco_weights", "assets"))
        folder = tmp_path_factory.mktemp("coco")
        files = sorted((assets / "data/coco-mini/images/val2017").iterdir())[::10]
        run_isolated("tests.parity.oracle", folder, weights, *files)
    else:
        folder = request.getfixturevalue("oracle_folder")
    return torch.load(folder / f"{request.param}.answers")
